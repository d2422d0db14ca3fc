"""A teacher behind an OpenAI-compatible endpoint."""

import asyncio
import queue
from collections.abc import Callable, Sequence

from covey.errors import RunError
from covey.recall.config import LOCAL_MAX_NEW_TOKENS, TeacherConfig
from covey.recall.teacher import Chat, Identity
from covey.types import ChatReply
from covey.utils import aio
from covey.utils.openai_client import ChatClient


class EndpointTeacher:
    """Sends the teacher's requests concurrently, with only the sampling parameters that the user set."""

    def __init__(self, config: TeacherConfig, warn: Callable[[str], None]) -> None:
        self._config = config
        self._client = ChatClient(
            config.url or "",
            config.model,
            section="teacher",
            api_key_env=config.api_key_env,
            concurrency=config.concurrency,
            requests_per_minute=config.requests_per_minute,
            timeout=config.timeout,
            retries=config.retries,
            warn=warn,
        )

    @property
    def identities(self) -> Sequence[Identity]:
        """A parameter that is unset also accepts replies that were sampled with a local teacher's default."""
        config, url = self._config, self._client.url
        return [
            (url, config.model, config.max_new_tokens, config.temperature),
            (url, config.model, config.max_new_tokens or LOCAL_MAX_NEW_TOKENS, config.temperature or 0.0),
        ]

    def answer(self, chats: Sequence[Chat], on_reply: Callable[[int, ChatReply], None]) -> None:
        replies: queue.SimpleQueue[tuple[int, ChatReply] | None] = queue.SimpleQueue()
        future = aio.start(self._request_all(chats, replies.put))
        future.add_done_callback(lambda _: replies.put(None))
        try:
            for index, reply in iter(replies.get, None):
                on_reply(index, reply)
            future.result()
        except RunError as error:
            raise RunError(f"{error}. The replies so far are saved: run the command again to continue.") from None
        finally:
            future.cancel()

    async def _request_all(self, chats: Sequence[Chat], deliver: Callable[[tuple[int, ChatReply]], None]) -> None:
        """Deliver each reply with its chat's index. After a failure, wait for the requests in flight and raise it."""
        config, client = self._config, self._client

        async def request(index: int, chat: Chat) -> None:
            try:
                reply = await client.complete(chat, max_tokens=config.max_new_tokens, temperature=config.temperature)
            except Exception:
                client.drain()
                raise
            deliver((index, reply))

        async with client:
            outcomes = await asyncio.gather(*map(request, range(len(chats)), chats), return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
