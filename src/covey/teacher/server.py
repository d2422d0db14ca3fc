"""A teacher on a vLLM server, which scores given tokens through the `prompt_logprobs` of its completions route."""

import asyncio
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import httpx

from covey.engine.vllm import api
from covey.engine.vllm.connection import Connection, TransientServerError
from covey.errors import EngineError, InputError, describe_unknown
from covey.teacher.config import TeacherConfig
from covey.types import Turn
from covey.utils import aio

RETRY_SECONDS = (0.5, 1, 2, 4, 8, 16, 32)
"""The waits before each further attempt at a request."""

_PROBE = "the ferry leaves at 9 and takes 45 minutes: when does it arrive?"
_PROBED_TOKENS = 2000  # spread over the vocabulary
_WORTH_RETRYING = (httpx.codes.REQUEST_TIMEOUT, httpx.codes.TOO_MANY_REQUESTS)

_Ids = tuple[int, ...]


class TeacherServer:
    """A checked connection to the teacher's server. Making one raises `InputError` if the server does not suit.

    `tokenizer` is the student's.
    """

    def __init__(self, config: TeacherConfig, tokenizer: Any) -> None:
        assert config.url is not None
        self._config, self._name = config, f"the teacher's server at {config.url}"
        self._connection = Connection(config.url, config.timeout, config.api_key_env, "teacher.timeout")
        self.vocabulary: int = max(tokenizer.get_vocab().values()) + 1
        """How many ids the server is sure to take. It does not say how far its model is padded."""
        try:
            self.context = self._read_context()
            self._refuse_other_tokenizer(tokenizer)
            self.probe = self._score_probe(tokenizer)
            """The teacher's log-probs of a fixed text, by which its weights are recognised."""
        except TransientServerError as error:
            key = f"; put its key in ${config.api_key_env}" if error.status == httpx.codes.UNAUTHORIZED else ""
            raise InputError(f"teacher.url: {self._name} {error}{key}") from None

    def logprobs(self, turns: Sequence[Turn]) -> list[list[float]]:
        """Return the log-prob of each response token, by turn. Raises `EngineError` if the server stays down.

        A turn that a later one continues is read from that one's request, so an episode that only grows takes one.
        """
        sequences = [turn.prompt_ids + turn.response_ids for turn in turns]
        longest = _longest_continuations(sequences)
        scored: dict[_Ids, list[float]] = {}

        async def work(pending: Iterator[_Ids]) -> None:
            for ids in pending:
                scored[ids] = await self._score_with_retries(ids)

        pending = iter(dict.fromkeys(longest.values()))
        aio.TaskSet().run_all(work(pending) for _ in range(self._config.concurrency))
        return [
            scored[longest[ids]][len(turn.prompt_ids) - 1 : len(ids) - 1]
            for turn, ids in zip(turns, sequences, strict=True)
        ]

    async def _score_with_retries(self, ids: _Ids) -> list[float]:
        waits = iter(RETRY_SECONDS)
        while True:
            try:
                return await self._score(ids)
            except TransientServerError as error:
                if error.status and httpx.codes.is_client_error(error.status) and error.status not in _WORTH_RETRYING:
                    raise EngineError(f"{self._name} {error}") from None
                if (seconds := next(waits, None)) is None:
                    raise EngineError(f"{self._name} {error}, on the last of {len(RETRY_SECONDS) + 1} tries") from None
            await asyncio.sleep(seconds)

    async def _score(self, ids: _Ids) -> list[float]:
        """Return the log-prob of every token but the first."""
        call = api.score_prompt(self._config.model, ids)
        logprobs: list[float] = await self._connection.request(call, partial(api.read_prompt_logprobs, ids))
        if any(map(math.isnan, logprobs)):
            raise TransientServerError("gave a log-prob that is not a number")
        return logprobs

    def _ask(self, call: api.ServerCall, read: Callable[[Any], Any]) -> Any:
        return aio.run(self._connection.request(call, read))

    def _read_context(self) -> int:
        contexts, model = self._ask(api.MODELS, api.read_contexts), self._config.model
        if model not in contexts:
            raise InputError(f"teacher.model: {self._name} has an {describe_unknown('model', model, contexts)}")
        return int(contexts[model]) - 1  # the server samples one token after those that it scores

    def _refuse_other_tokenizer(self, tokenizer: Any) -> None:
        """Have the server tokenize the student's added tokens and a sample of the rest, and look for further ones."""
        model, spread = self._config.model, range(0, self.vocabulary, max(1, self.vocabulary // _PROBED_TOKENS))
        text = _PROBE + tokenizer.decode([*spread, *tokenizer.added_tokens_decoder])
        ours = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if self._ask(api.tokenize(model, text), api.read_tokens) != ours:
            fault = "it gives other ids for the same text"
        elif extra := self._text_of(self.vocabulary):
            fault = f"it has the token {extra[:40]!r}, which the student lacks"
        else:
            return
        raise InputError(
            f"teacher.model: {model} and the student have different tokenizers, so their tokens cannot be compared: "
            f"{fault}"
        )

    def _text_of(self, token: int) -> str:
        try:
            return str(self._ask(api.detokenize(self._config.model, [token]), api.read_text))
        except TransientServerError as error:
            if error.status in (httpx.codes.BAD_REQUEST, httpx.codes.INTERNAL_SERVER_ERROR):  # it has no such id
                return ""
            raise

    def _score_probe(self, tokenizer: Any) -> list[float]:
        logprobs = aio.run(self._score(tuple(tokenizer.encode(_PROBE))[: self.context]))
        if max(logprobs) > 1e-3:
            raise InputError(f"teacher.url: {self._name} gives logits for log-probs; start it without --logprobs-mode")
        return [round(logprob, 4) for logprob in logprobs]


def _longest_continuations(sequences: Sequence[_Ids]) -> dict[_Ids, _Ids]:
    """Map each sequence to one that starts with it and that no other continues."""
    longest: dict[_Ids, _Ids] = {}
    following: _Ids = ()
    for ids in sorted(set(sequences), reverse=True):
        following = longest[ids] = following if following[: len(ids)] == ids else ids
    return longest
