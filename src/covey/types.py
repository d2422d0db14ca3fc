"""The data that flows through a step: Problem → Turn → Episode → Group."""

import statistics
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from PIL.Image import Image

Message = Mapping[str, Any]
Callback = Callable[[dict[str, Any]], object]
Row = Mapping[str, Any]
Observation = str | Sequence[Message]
"""What an environment tells the model. Text is treated as a message from the user."""
UNTRAINED = "untrained"
"""The model's name in an agent's call that is to be sampled, but neither trained on nor graded."""
Ending = Literal["done", "turns", "tokens", "failed"]
"""Why an episode ended: it finished, reached the turn limit, reached the token limit, or its environment failed."""


@dataclass(frozen=True, kw_only=True)
class ImageRef(ABC):
    """A validated image that is decoded on demand. Two references are equal if their files' bytes are."""

    digest: str
    """SHA-256 of the file."""
    size: tuple[int, int] = field(compare=False)
    """The width and height of the decoded image, in pixels."""
    content: bytes | str = field(compare=False, repr=False)
    """The file's bytes, or its absolute path."""
    where: str = field(default="image", compare=False)
    """The row that the image came from, for errors that appear only when it is decoded."""

    @abstractmethod
    def open(self) -> "Image":
        """Decode the image to RGB, as a viewer would show it."""


@dataclass(frozen=True, kw_only=True)
class Problem:
    """One prompt to sample responses for, with the data that its rewards need."""

    id: str
    """Unique within a run. It tells a user where the problem came from, as in `train.jsonl:17`."""
    prompt: str | Sequence[Message]
    """Text or chat messages. With images it is messages, and each `content` is a list of `{"type": "text", "text":
    ...}` and `{"type": "image"}` parts."""
    images: tuple[ImageRef, ...] = ()
    """One image per image part of the prompt, in order."""
    answer: Any = None
    """The reference answer, if there is one."""
    columns: Row = field(default_factory=dict)
    """The columns of the dataset row. Reward functions receive them as arguments."""
    tools: Sequence[Mapping[str, Any]] | None = None
    """Function schemas for the model's chat template."""
    source: str = ""
    """The name of the training source or test set that it came from, which determines its rewards."""
    from_text: bool = False
    """Whether the row's prompt was text, even if a system prompt or images have since made it messages. Reward
    functions then get text."""


@dataclass(frozen=True, kw_only=True)
class Demonstration:
    """A conversation that supervised training imitates."""

    problem: Problem
    messages: Sequence[Message]
    imitated: tuple[int, ...]
    """The indices of the assistant messages that are trained on."""
    prefilled: bool = False
    """Whether the first of those messages continues a reply that the prompt began."""


@dataclass(frozen=True)
class Step:
    """An environment's response to one reply from the model."""

    observation: Observation = ""
    """What the model sees next."""
    _: KW_ONLY
    reward: float = 0.0
    """The reward for this turn."""
    done: bool = False
    """Whether the episode is over."""
    success: bool | None = None
    """Whether the task was achieved. If no step sets it, an episode succeeds when its rewards sum to 1 or more."""
    invalid: bool = False
    """Whether the reply contained no action, or one that is not allowed."""


@dataclass(frozen=True)
class Endpoint:
    """An OpenAI-compatible server, as a client needs to know it."""

    base_url: str
    """The address on loopback, ending in `/v1`."""
    api_key: str = field(repr=False)
    """An episode's key identifies it, and stops working when the episode ends."""
    model: str
    """The model's name. A request that gives another name reaches the same model."""


@dataclass(frozen=True, eq=False)
class FinishedEnvironment:
    """An instance of a class for TRL, as its episode left it."""

    instance: Any
    reward: Any
    """What its `get_reward` returned, or None if it has none."""
    release: Callable[[], object]
    """Lets another episode use the instance. Call it once every reward has been computed."""

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """Leave the instance in this process. A reward worker receives None."""
        return type(None), ()


@dataclass(frozen=True, kw_only=True)
class Response:
    """The model's output for one problem, as a reward sees it."""

    problem: Problem
    text: str
    """The text of the last turn. See `Turn.text`."""
    message: Message = field(default_factory=dict)
    """The last turn's reasoning, content and tool calls. See `Turn.message`. A saved response has only its calls."""
    token_ids: Sequence[int] | None = None
    """The sampled tokens of all turns, including stop tokens. None for a saved response, if no reward needs them."""
    truncated: bool = False
    """Whether any turn reached its token limit."""
    messages: Sequence[Message] = ()
    """With an environment, the replies and observations that followed the prompt."""
    opening: Sequence[Message] = ()
    """With an environment, the messages that its `reset` added to the prompt."""
    steps: Sequence[Step] = ()
    """With an environment, what it returned for each turn."""
    returned: Mapping[str, float | None] = field(default_factory=dict)
    """With an agent, the rewards that it returned. A single number is under `agent`."""
    environment: FinishedEnvironment | None = None
    """With a class for TRL, the instance that the episode ran in."""


@dataclass(frozen=True, kw_only=True)
class CallContext:
    """What an agent sent in the call that a turn replies to."""

    parent: int | None
    """The index of the earlier turn whose conversation the call continues. None for a fresh context."""
    messages: Sequence[Message]
    """The messages after the parent's reply, or all of them if there is no parent."""
    tools: Sequence[Mapping[str, Any]] = ()


@dataclass(frozen=True, kw_only=True)
class Turn:
    """One reply, with the exact tokens that the model saw and sampled. Training uses these ids, never the text."""

    prompt_ids: tuple[int, ...]
    """The whole context of this turn, including earlier turns."""
    response_ids: tuple[int, ...]
    """The sampled tokens, including the stop token if there was one."""
    logprobs: tuple[float, ...]
    """Per response token, at the sampling temperature. Empty if the tokens were not sampled in this context."""
    entropies: tuple[float, ...]
    """Per response token, in nats. Empty if `logprobs` is empty or the engine gives no entropies."""
    text: str
    """The reply without special tokens. Reasoning is in `<think>` tags, even if the prompt opened it or the model has
    other marks for it. Calls that the model marks with special tokens are JSON in `<tool_call>` tags."""
    truncated: bool
    """Whether the reply reached its token limit."""
    policy_version: int
    """The number of training steps that the sampling weights had taken, at the turn's first token."""
    token_versions: tuple[int, ...] = field(default=(), repr=False)
    """The same for each response token. With `rollout.max_staleness`, the weights may change within a turn. Empty if
    `logprobs` is empty."""
    observation: Sequence[Message] = ()
    """The environment's answer to this reply."""
    invalid: bool = False
    """Whether the environment marked the reply as invalid."""
    rewards: Mapping[str, float] = field(default_factory=dict)
    """This turn's unweighted part of each reward that is a sum over turns."""
    fired: tuple[int, ...] = ()
    """With a guide, the response indices at which the base model's token was resampled."""
    changed: tuple[int, ...] = ()
    """The indices in `fired` at which resampling gave a different token."""
    routes: tuple[bytes, ...] = field(default=(), repr=False)
    """The experts that the sampler chose, if it recorded them. Joined, the parts are an int16 array, [tokens − 1,
    expert layers, experts per token], over the prompt and the response."""
    message: Message = field(default_factory=dict)
    """The reply as an assistant message: `content` and, if it has them, `reasoning_content` and `tool_calls`. If a
    call cannot be read, it has `tool_call_error` in place of the calls."""
    call: CallContext | None = None
    """With an agent, what it sent. Its turns form a tree, so a turn need not follow from the one before it."""
    pieces: tuple["Turn", ...] = field(default=(), repr=False)
    """If a rollout part forked the reply or wrote into it, each run of sampled tokens as a turn with its own context.
    `response_ids` is then their tokens in order, and `text` is the whole reply."""
    joined_ids: tuple[int, ...] = field(default=(), repr=False)
    """If a rollout part forked the reply or wrote into it, all its tokens, with those that are not trained on."""
    overlapped: int = 0
    """How many response tokens were in threads beside a longer one."""

    @property
    def critical_path(self) -> int:
        """The number of response tokens, counting only the longest thread of each fork."""
        return len(self.response_ids) - self.overlapped

    @property
    def reply_ids(self) -> tuple[int, ...]:
        """The reply as later turns see it."""
        return self.joined_ids or self.response_ids


@dataclass(frozen=True, kw_only=True)
class Episode:
    """One graded attempt at a problem. Without an environment it has a single turn."""

    turns: tuple[Turn, ...]
    rewards: Mapping[str, float | None]
    """Unweighted rewards by name. A value is None if that reward failed or did not apply."""
    failed: frozenset[str] = frozenset()
    """The names of the rewards that failed."""
    unjudged: frozenset[str] = frozenset()
    """The rewards for which a judge or reward model gave no verdict. Those that are also in `failed` could not judge
    this episode, and the others had an outage. Neither affects the episode's other rewards."""
    notes: Mapping[str, Any] = field(default_factory=dict)
    """What the reward functions logged about this episode."""
    opening: Sequence[Message] = ()
    """The messages that the environment's `reset` added to the prompt. In a group that a rollout part made, all
    those before the first turn."""
    ending: Ending | None = None
    """Why the episode ended. None without an environment."""
    origin: Literal["sampled", "edited", "demonstration", "padding"] = "sampled"
    """Whether it was sampled, changed by an edit, built from a reference solution, or only fills up a small group."""

    @property
    def length(self) -> int:
        """The number of response tokens in all turns."""
        return sum(len(turn.response_ids) for turn in self.turns)

    @property
    def critical_path(self) -> int:
        """The number of response tokens that were sampled one after another. Without forks, it is the `length`."""
        return sum(turn.critical_path for turn in self.turns)

    @property
    def truncated(self) -> bool:
        """Whether any turn reached its token limit."""
        return any(turn.truncated for turn in self.turns)


@dataclass(frozen=True, kw_only=True)
class Group:
    """The K episodes sampled for one problem."""

    problem: Problem
    episodes: tuple[Episode, ...]
    reward_weights: Mapping[str, float]
    """The weight of each reward in an episode's total."""
    outcomes: tuple[float | None, ...]
    """Per episode, 1 or 0 by the success rule, or the reward itself if the rule uses its mean. An episode whose
    deciding reward failed counts as wrong, or gets the worst outcome of its batch."""
    demonstration: Episode | None = None
    """A graded reference solution, for a group edit that `needs` one. None if the problem has none."""
    worst_rewards: Mapping[str, float] = field(default_factory=dict)
    """Each reward's worst value in the batch, unweighted. It stands in for the rewards of a failed episode."""
    mean_rewards: Mapping[str, float] = field(default_factory=dict)
    """Each reward's mean in the batch. It stands in for a verdict that an outage took from this whole group."""

    def has_failed(self, episode: Episode) -> bool:
        """Whether the episode's environment failed, or a reward whose weight is not 0."""
        return any(self.reward_weights[name] for name in episode.failed - episode.unjudged)

    def counted_rewards(self, episode: Episode) -> Mapping[str, float | None]:
        """The rewards that training uses. A failed episode gets the worst value of every one, so it beats no other.

        A verdict that an outage took is the mean of the group's others, so the episode neither gains nor loses by it.
        """
        rewards = self._before_outages(episode)
        lost = episode.unjudged - episode.failed
        if (
            not lost
            or self.has_failed(episode)
            or not any(self.reward_weights.get(name) and value is not None for name, value in rewards.items())
        ):
            return rewards
        others = [self._before_outages(each) for each in self.episodes]
        return {**rewards, **{name: _mean_of(name, others, self.mean_rewards.get(name)) for name in lost}}

    def _before_outages(self, episode: Episode) -> Mapping[str, float | None]:
        if self.has_failed(episode):
            known = all(name in self.worst_rewards for name in episode.failed if self.reward_weights[name])
            return self.worst_rewards if known else {}
        # An episode that could not be judged gets the worst verdict, or it could escape a bad one.
        return {**episode.rewards, **{name: self.worst_rewards.get(name) for name in episode.failed & episode.unjudged}}

    def total(self, episode: Episode) -> float | None:
        """The weighted sum of the counted rewards. None if none applies, or if one failed on the whole batch."""
        return weighted_sum(self.reward_weights, self.counted_rewards(episode))


def pieces_of(turns: Iterable[Turn]) -> list[Turn]:
    """Return the turns' runs of sampled tokens, each with the context that a model has to score it in."""
    return [piece for turn in turns for piece in turn.pieces or (turn,) if piece.response_ids]


def weighted_sum(weights: Mapping[str, float], rewards: Mapping[str, float | None]) -> float | None:
    """Sum the rewards that have a weight and a value, or return None if none has. The result is always finite."""
    terms = [_finite(weight * value) for name, weight in weights.items() if (value := rewards.get(name)) is not None]
    return _finite(sum(terms)) if terms else None


def _mean_of(name: str, rows: Iterable[Mapping[str, float | None]], default: float | None = None) -> float | None:
    """The mean is exact, so that that of equal values cannot differ from them and make an advantage."""
    values = [value for row in rows if (value := row.get(name)) is not None]
    return statistics.mean(values) if values else default


def _finite(value: float) -> float:
    return max(-sys.float_info.max, min(value, sys.float_info.max))


def with_worst_rewards(groups: Sequence[Group]) -> list[Group]:
    """Set `worst_rewards` and `mean_rewards` in the groups of one batch.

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

    episodes = [episode for group in groups for episode in group.episodes]
    lost = {name for episode in episodes for name in episode.unjudged}
    means = {name: mean for name in lost if (mean := _mean_of(name, (e.rewards for e in episodes))) is not None}
    return [replace(group, worst_rewards=worst(group.reward_weights), mean_rewards=means) for group in groups]


def as_python(value: Any) -> Any:
    """Convert an array, tensor or series to lists and numbers, without importing its library."""
    return value.tolist() if hasattr(value, "tolist") else value
