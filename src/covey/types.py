"""The data that flows through a step: Problem → Turn → Episode → Group."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from covey.data.images import ImageRef

Message = Mapping[str, Any]
Row = Mapping[str, Any]
Observation = str | Sequence[Message]
"""Text is a message from the user."""
Ending = Literal["done", "turns", "tokens", "failed"]
"""Why an episode ended: by itself, at one of two limits, or because its environment raised or hung."""


@dataclass(frozen=True, kw_only=True)
class Problem:
    id: str
    """Unique in a run, and tells a user where to look: `train.jsonl:17`."""
    prompt: str | Sequence[Message]
    """With images it is messages, and every `content` is a list of `{"type": "text", "text": ...}` and
    `{"type": "image"}` parts."""
    images: tuple["ImageRef", ...] = ()
    """One for each image part, in order."""
    answer: Any = None
    columns: Row = field(default_factory=dict)
    """The row's own columns, which a user's reward functions receive."""
    tools: Sequence[Mapping[str, Any]] | None = None
    """Function schemas for the model's chat template."""
    source: str = ""
    """The source or test set that it came from, which decides its rewards."""
    from_text: bool = False
    """Whether the row's prompt was text, even if a system prompt or images have since made it messages. Reward
    functions then get text."""


@dataclass(frozen=True, kw_only=True)
class Demonstration:
    """What supervised training imitates."""

    problem: Problem
    messages: Sequence[Message]
    imitated: tuple[int, ...]
    """The places of the assistant's messages that are trained on."""
    prefilled: bool = False
    """Whether the first of them goes on from the message before it, with which the prompt begins the reply."""


@dataclass(frozen=True)
class Step:
    """An environment's answer to one reply."""

    observation: Observation = ""
    _: KW_ONLY
    reward: float = 0.0
    done: bool = False
    success: bool | None = None
    """Whether the task is achieved. If no step says, it is when the rewards sum to 1 or more."""
    invalid: bool = False
    """The reply held no action, or one that is not allowed."""


@dataclass(frozen=True, kw_only=True)
class Response:
    """What a reward grades."""

    problem: Problem
    text: str
    """Of the last turn."""
    token_ids: Sequence[int] | None = None
    """Of every turn, with stop tokens. None for a saved response, when no reward asks for tokens."""
    truncated: bool = False
    messages: Sequence[Message] = ()
    """With an environment, all that followed the prompt."""
    steps: Sequence[Step] = ()


@dataclass(frozen=True, kw_only=True)
class Turn:
    """The exact tokens that the sampler saw and drew. Training uses these ids, never the text."""

    prompt_ids: tuple[int, ...]
    response_ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    """Of each drawn token, at the sampling temperature. Empty if the tokens were not sampled in this context."""
    entropies: tuple[float, ...]
    """Empty then too, or if the engine gives none."""
    text: str
    truncated: bool
    policy_version: int
    observation: Sequence[Message] = ()
    """What the environment answered."""
    invalid: bool = False
    rewards: Mapping[str, float] = field(default_factory=dict)
    """This turn's terms of those of the episode's rewards that are sums over turns. Unweighted."""
    fired: tuple[int, ...] = ()
    """With a guide, the places in the response where the base model's token was drawn anew."""
    changed: tuple[int, ...] = ()
    """Those of them where another token came out."""


@dataclass(frozen=True, kw_only=True)
class Episode:
    turns: tuple[Turn, ...]
    rewards: Mapping[str, float | None]
    """Unweighted. None where a reward failed or did not apply."""
    failed: frozenset[str] = frozenset()
    """The rewards that are None because they failed."""
    notes: Mapping[str, Any] = field(default_factory=dict)
    """What the reward functions logged about it."""
    opening: Sequence[Message] = ()
    """What the environment added to the prompt."""
    ending: Ending | None = None
    """None without an environment."""
    origin: Literal["sampled", "edited", "demonstration"] = "sampled"

    @property
    def length(self) -> int:
        return sum(len(turn.response_ids) for turn in self.turns)

    @property
    def truncated(self) -> bool:
        return any(turn.truncated for turn in self.turns)


@dataclass(frozen=True, kw_only=True)
class Group:
    """The K episodes sampled for one problem."""

    problem: Problem
    episodes: tuple[Episode, ...]
    reward_weights: Mapping[str, float]
    outcomes: tuple[float | None, ...]
    """By the success rule: 1 or 0 for right or wrong, or the reward itself where it is judged by its mean.
    A response on which the deciding reward failed is wrong, or has the worst outcome of its batch."""
    demonstration: Episode | None = None
    """A graded reference solution, for a group edit that `needs` one. None if the problem has none."""
    worst_rewards: Mapping[str, float] = field(default_factory=dict)
    """Each reward's worst value in the batch, unweighted. It stands in for the rewards of a failed episode."""

    def has_failed(self, episode: Episode) -> bool:
        """Whether the episode's environment failed, or a reward whose weight is not 0."""
        return any(self.reward_weights[name] for name in episode.failed)

    def counted_rewards(self, episode: Episode) -> Mapping[str, float | None]:
        """The rewards that training uses. A failed episode gets the worst value of every one, so it beats no other."""
        if self.has_failed(episode):
            known = all(name in self.worst_rewards for name in episode.failed if self.reward_weights[name])
            return self.worst_rewards if known else {}
        return episode.rewards

    def total(self, episode: Episode) -> float | None:
        """The weighted sum of the counted rewards. None if none applies, or if one failed on the whole batch."""
        return weighted_sum(self.reward_weights, self.counted_rewards(episode))


def weighted_sum(weights: Mapping[str, float], rewards: Mapping[str, float | None]) -> float | None:
    """Sum the rewards that have a weight and a value, or return None if none has. The result is always finite."""
    terms = [_finite(weight * value) for name, weight in weights.items() if (value := rewards.get(name)) is not None]
    return _finite(sum(terms)) if terms else None


def _finite(value: float) -> float:
    return max(-sys.float_info.max, min(value, sys.float_info.max))


def with_worst_rewards(groups: Sequence[Group]) -> list[Group]:
    """Set `worst_rewards` in the groups of one batch.

    The worst value is the lowest in the batch, or the highest under a negative weight. 0 is always a candidate, because
    a reward that raises on every wrong answer shows only the values of right ones.
    """
    seen: dict[str, list[float]] = {}
    for group in groups:
        for rewards in (group.worst_rewards, *(episode.rewards for episode in group.episodes)):
            for name, value in rewards.items():
                if value is not None:
                    seen.setdefault(name, [0.0]).append(value)
    if any(not g.has_failed(e) and g.total(e) is not None for g in groups for e in g.episodes):
        seen = {name: [0.0] for group in groups for name in group.reward_weights} | seen
    lowest, highest = ({name: pick(values) for name, values in seen.items()} for pick in (min, max))

    def worst(weights: Mapping[str, float]) -> dict[str, float]:
        return {name: (highest if weight < 0 else lowest)[name] for name, weight in weights.items() if name in seen}

    return [replace(group, worst_rewards=worst(group.reward_weights)) for group in groups]


@dataclass(frozen=True, kw_only=True)
class ChatReply:
    """A model's reply to one request."""

    text: str = ""
    truncated: bool = False
    refusal: str | None = None
    """Why this one request was rejected, for example because it is too long for the model."""
