"""A teacher that runs in this process, on Covey's engine."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from covey.chat_format.renderer import ChatRenderer
from covey.engine.config import EngineConfig
from covey.engine.protocol import Engine, Request, Sampling
from covey.model.config import ModelConfig
from covey.model.info import ModelInfo
from covey.recall.config import LOCAL_MAX_NEW_TOKENS, TeacherConfig
from covey.recall.labelling import answer_prefix
from covey.recall.teacher import Chat, Identity
from covey.training.console import Progress
from covey.training.model_loader import ModelLoader
from covey.training.trained_model import read_named_model
from covey.types import ChatReply, Problem


class LocalTeacher:
    """Generates labels with a local model, which is loaded only if some reply is not in the cache."""

    def __init__(self, config: TeacherConfig) -> None:
        self._config = config
        self._max_new_tokens = config.max_new_tokens or LOCAL_MAX_NEW_TOKENS
        self._temperature = config.temperature or 0.0
        # Thinking would spend the token limit before the label began. Templates without the switch ignore it.
        self._model = ModelConfig(name=config.model, chat_template_kwargs={"enable_thinking": False})

    @cached_property
    def identities(self) -> Sequence[Identity]:
        """A folder's files are part of the identity, because it may be trained further under the same name."""
        folder = Path(self._config.model)
        files = sorted(file for file in folder.iterdir() if file.is_file()) if folder.is_dir() else []
        state = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        return [(self._config.model, state, self._max_new_tokens, self._temperature)]

    def answer(self, chats: Sequence[Chat], on_reply: Callable[[int, ChatReply], None]) -> None:
        config, model_info = self._config, self._model_info
        renderer = ChatRenderer(self._model, model_info)
        sampling = Sampling(
            max_new_tokens=self._max_new_tokens, stop_ids=model_info.stop_ids, temperature=self._temperature
        )
        # A batch at a time, so that an interruption loses little. Its prompts share the rules, computed once.
        for start in range(0, len(chats), config.concurrency):
            requests = {}
            for index, chat in enumerate(chats[start : start + config.concurrency], start):
                # Prefilling the first word keeps a small model to the format.
                prefilled = [*chat, {"role": "assistant", "content": answer_prefix(chat)}]
                ids = renderer.encode(Problem(id="teacher.model", prompt=prefilled))
                if model_info.context is not None and len(ids) >= model_info.context:
                    on_reply(
                        index, ChatReply(refusal=f"{len(ids):,} tokens do not fit a context of {model_info.context:,}")
                    )
                else:
                    seed = int.from_bytes(hashlib.sha256(repr(ids).encode()).digest()[:7])
                    requests[index] = Request(prompt_ids=ids, seeds=(seed,))
            groups = self._engine.generate(list(requests.values()), sampling) if requests else []
            for index, (completion,) in zip(requests, groups, strict=True):
                prefix, prompt_ids = answer_prefix(chats[index]), requests[index].prompt_ids
                text = prefix + renderer.parser.parse(completion.token_ids, prompt_ids, prefill=prefix).text
                on_reply(index, ChatReply(text=text, truncated=completion.truncated))

    @cached_property
    def _model_info(self) -> ModelInfo:
        return read_named_model(self._model, "teacher.model")

    @cached_property
    def _engine(self) -> Engine:
        settings = EngineConfig(max_responses=self._config.concurrency)
        return ModelLoader(self._model, settings, self._model_info, None, 0, Progress()).load_for_inference(guide=None)
