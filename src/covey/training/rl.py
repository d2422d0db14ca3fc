"""Starting a run of reinforcement learning, or resuming one."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from covey.config.schema import Config
from covey.run.reader import Run
from covey.training.console import Progress
from covey.training.destination import Destination
from covey.training.held_out import History
from covey.training.setup import set_up
from covey.utils.distributed import SINGLE_PROCESS, Ranks


def train(
    config: Config,
    *,
    out: Path,
    resume: bool = False,
    data: Any = None,
    test: Any = None,
    on_step: Callable[[dict[str, Any]], object] | None = None,
    quiet: bool = False,
    validate: bool = False,
    ranks: Ranks = SINGLE_PROCESS,
) -> Run:
    with ExitStack() as stack:
        destination = Destination(stack, "train", config, out, resume, ranks)
        config = destination.config
        progress = Progress(quiet or not ranks.is_main)
        prepared = set_up(
            config, training=True, data=data, test=test, progress=progress, validate=validate, ranks=ranks
        )
        setup = stack.enter_context(prepared)
        destination.check(setup.data, setup.source, progress)
        trained = destination.trained_before(setup.data, setup.source)
        setup = replace(setup, data=destination.held_out(setup.data, trained, progress))

        from covey.training.dry_run import warn_of_memory
        from covey.training.trainer import Trainer

        if ranks.size == 1:
            warn_of_memory(setup)
        policy, sampler = setup.load(overlapping=config.rollout.max_staleness > 0)
        weights = {source: dict(setup.grader.weights(source)) for source in setup.data.train_sources}
        with destination.writing(policy, setup.data.fingerprint, reward_weights=weights) as writer:
            Trainer(setup, policy, sampler, writer).run(History(setup.data, trained), on_step)
    return writer.run
