"""What an algorithm's edits need, tried once before a model loads."""

from typing import TYPE_CHECKING

from covey.errors import InputError
from covey.model.transcripts import DemonstrationEncoder
from covey.rollout.demonstrator import Demonstrator
from covey.rollout.editor import Editor
from covey.rollout.retelling import TurnEncoder
from covey.tasks.columns import plain_name
from covey.tasks.demonstrations import RESPONSE_COLUMNS, Demonstrations, filled_columns
from covey.tasks.problems import ProblemSet
from covey.types import Episode

if TYPE_CHECKING:
    from covey.workflows.setup import Setup

_TRIED = 16  # problems of each source
_WORKED = [name for name in RESPONSE_COLUMNS if name != "answer"]


def open_editor(setup: "Setup") -> Editor | None:
    algorithm = setup.config.algorithm
    if algorithm.episode_edit is None and algorithm.group_edit is None:
        return None
    reteller = TurnEncoder(setup.renderer, DemonstrationEncoder(setup.renderer, setup.source))
    demonstrator = _demonstrator(setup, reteller) if algorithm.needs("demonstration") else None
    return Editor(reteller=reteller, judge=setup.judge, context=setup.episode_context, demonstrator=demonstrator)


def _demonstrator(setup: "Setup", reteller: TurnEncoder) -> Demonstrator:
    config, training = setup.config, setup.data.training
    kind, part = next(pair for pair in config.algorithm.parts() if "demonstration" in pair[1].inputs())
    needy = f"algorithm.{kind}: {part.name} needs reference solutions"
    columns = {name: found for name, rows in training.items() if (found := _column(rows, config.task.response_column))}
    for source in (name for name in training if name not in columns and name not in setup.worlds):
        raise InputError(
            f"{needy}, and {source!r} has none in {', '.join(_WORKED)}; name their column in task.response_column "
            f'("answer" will do if the bare answer is the response that you want)'
        )
    demonstrator = Demonstrator(
        columns=columns,
        worlds=setup.worlds,
        reteller=reteller,
        grader=setup.grader,
        config=config.rollout,
        context=setup.episode_context,
        max_steps=config.train.steps,
    )
    for problems in training.values():
        _try(demonstrator, problems, setup, needy)
    return demonstrator


def _column(problems: ProblemSet, setting: str | None) -> Demonstrations | None:
    """Bare answers are taken only when asked for: they would teach the model to skip its reasoning."""
    worked = any(plain_name(name) in _WORKED for name in filled_columns(problems))
    return Demonstrations.find(problems, setting) if setting or worked else None


def _try(demonstrator: Demonstrator, problems: ProblemSet, setup: "Setup", needy: str) -> None:
    source, count = problems.source, min(_TRIED, len(problems))
    tried = [problems[len(problems) * i // count] for i in range(count)]
    found = demonstrator.episodes([(problem, seed) for seed, problem in enumerate(tried)], step=0)
    reasons, episodes = [f for f in found if isinstance(f, str)], [f for f in found if isinstance(f, Episode)]
    if not episodes:
        raise InputError(f"{needy}, and none of {count} problems of {source!r} has one that will do. {reasons[0]}")
    if reasons:
        setup.progress.warn(f"{needy}, and {len(reasons)} of {count} problems tried have none. {reasons[0]}")
    if not any(setup.judge.outcome(source, episode.rewards) for episode in episodes):
        setup.progress.warn(f"{needy}, but the rewards call none of {len(episodes)} from {source!r} right")
