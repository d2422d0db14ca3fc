"""An environment's own expert, in the place of a model."""

from collections.abc import Mapping, Sequence

from covey.errors import brief
from covey.rewards.results import Fault
from covey.rollout.play import EpisodeState, TurnRequest
from covey.types import Turn


class ExpertClient:
    """For a problem whose id is in `written` it gives those replies instead, and then stops."""

    def __init__(self, written: Mapping[str, Sequence[str]] = {}) -> None:
        self._written = written
        self._asked: list[tuple[int, EpisodeState]] = []

    @property
    def busy(self) -> bool:
        return bool(self._asked)

    def ask(self, episode: int, seed: int, play: EpisodeState, speak: TurnRequest) -> None:
        self._asked.append((episode, play))

    def advance(self) -> Sequence[tuple[int, Turn | Fault | None]]:
        asked, self._asked = self._asked, []
        return [(episode, _reply(play, self._written.get(play.problem.id))) for episode, play in asked]

    def release(self, episode: int) -> None:
        """It keeps nothing between turns."""


def _reply(play: EpisodeState, written: Sequence[str] | None) -> Turn | Fault | None:
    assert play.environment is not None
    if written is not None and len(play.turns) == len(written):
        return None
    try:
        text = play.environment.expert() if written is None else written[len(play.turns)]
    except Exception as error:
        return Fault.of(error)
    if not isinstance(text, str):
        return Fault("wrong-type", f"expert returned {brief(text)}, not text")
    return Turn(prompt_ids=(), response_ids=(), logprobs=(), entropies=(), text=text, truncated=False, policy_version=0)
