"""The model's side of an episode: messages to a context, and a completion to a turn."""

from collections.abc import Sequence

from covey.engine.protocol import Completion, Engine, Sampling, token_limit
from covey.errors import InputError
from covey.model.chat import ChatRenderer
from covey.model.conversation import Conversation
from covey.rewards.results import Fault
from covey.rollout.play import EpisodeState, TurnRequest
from covey.rollout.seeds import derive_seeds
from covey.types import Turn


def as_turn(prompt_ids: tuple[int, ...], completion: Completion, renderer: ChatRenderer, version: int) -> Turn:
    return Turn(
        prompt_ids=prompt_ids,
        response_ids=tuple(completion.token_ids),
        logprobs=tuple(completion.logprobs),
        entropies=tuple(completion.entropies),
        text=renderer.decode(completion.token_ids),
        truncated=completion.truncated,
        policy_version=version,
        fired=tuple(completion.fired),
        changed=tuple(completion.changed),
    )


class EngineClient:
    def __init__(self, engine: Engine, renderer: ChatRenderer, sampling: Sampling, context: int | None) -> None:
        self._session, self._version = engine.session(sampling), engine.version
        self._renderer, self._sampling, self._context = renderer, sampling, context
        self._conversations: dict[int, Conversation] = {}
        self._asked: dict[int, tuple[int, ...]] = {}
        self._refused: list[tuple[int, Fault | None]] = []

    @property
    def busy(self) -> bool:
        return bool(self._refused) or self._session.busy

    def ask(self, episode: int, seed: int, play: EpisodeState, speak: TurnRequest) -> None:
        try:
            if speak.last is None:
                self._conversations[episode] = Conversation(self._renderer, speak.problem)
            else:
                self._conversations[episode].add(speak.last.text, speak.last.response_ids, speak.last.observation)
                [seed] = derive_seeds(1, seed, len(play.turns))
        except InputError as error:
            self._refused.append((episode, Fault("wrong-type", str(error))))
            return
        self._asked[episode] = ids = self._conversations[episode].ids
        if (limit := token_limit(len(ids), self._sampling.max_new_tokens, self._context)) > 0:
            self._session.submit(episode, ids, seed, limit)
        else:
            self._refused.append((episode, None))

    def advance(self) -> Sequence[tuple[int, Turn | Fault | None]]:
        if refused := self._refused:
            self._refused = []
            return refused
        finished = sorted(self._session.advance(), key=lambda pair: pair[0])
        return [(e, as_turn(self._asked[e], completion, self._renderer, self._version)) for e, completion in finished]

    def release(self, episode: int) -> None:
        self._session.release(episode)
        self._conversations.pop(episode, None)
        self._asked.pop(episode, None)
