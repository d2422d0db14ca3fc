"""Starting a supervised run, or resuming one."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from covey.config import Config
from covey.display.progress import Progress
from covey.ranks import ALONE, Ranks
from covey.rewards.grader import Grader
from covey.run.reader import Run
from covey.tasks.splits import merged
from covey.workflows.destination import Destination
from covey.workflows.examiner import Evaluator
from covey.workflows.health import Health
from covey.workflows.held_out import History
from covey.workflows.lessons import SFTDataset
from covey.workflows.setup import load_policy, set_up


def sft(
    config: Config,
    *,
    out: Path,
    resume: bool = False,
    on_step: Callable[[dict[str, Any]], object] | None = None,
    ranks: Ranks = ALONE,
) -> Run:
    """Accuracy is measured beside the held-out loss if the config names a task or lists rewards."""
    progress, task = Progress(quiet=not ranks.is_main), config.task
    with ExitStack() as stack:
        destination = Destination(stack, "sft", config, out, resume, ranks)
        config = destination.config
        lessons = SFTDataset(config, progress)
        graded = config.eval.every > 0 and bool(config.rewards or task.name)
        setup = stack.enter_context(set_up(config, training=False, progress=progress, ranks=ranks)) if graded else None
        destination.check(lessons.data, lessons.source, progress)
        trained = destination.trained_before(lessons.data, lessons.source)
        lessons.data = destination.held_out(lessons.data, trained, progress)
        if setup is not None:  # quietly, as these are the same test sets
            unseen = destination.held_out(setup.data, merged(trained, lessons.data.training_keys), Progress(quiet=True))
            setup = replace(setup, data=unseen)

        from covey.workflows.teacher import Teacher

        if setup is None:
            policy, examiner, grader = load_policy(config, lessons.source, progress, ranks=ranks), None, Grader({})
        else:
            policy, sampler = setup.load()
            examiner, grader = Evaluator(setup, sampler), setup.grader
        with destination.writing(policy, lessons.data.fingerprint) as writer:
            health = Health(grader, progress, writer.run)
            teacher = Teacher(config, lessons, policy, writer, progress, health, examiner)
            teacher.run(History(lessons.data, trained), on_step)
    return writer.run
