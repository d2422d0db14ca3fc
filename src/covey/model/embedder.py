"""Sentence embeddings from a text encoder, such as those of sentence-transformers."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from transformers import AutoModel

from covey.errors import InputError
from covey.model.config import ModelConfig
from covey.model.info import read_model_info
from covey.model.placement import pick_device

MAX_TOKENS = 128
_BATCH_SIZE = 32


class Embedder:
    """Embeds a text as the mean of its tokens' last hidden states. It reads only the first `MAX_TOKENS`."""

    def __init__(self, name: str, key: str) -> None:
        """`key` is the setting that names the model, for error messages."""
        info = read_model_info(ModelConfig(name=name), key)
        if info.tokenizer.pad_token is None or info.tokenizer.cls_token is None:
            raise InputError(f"{key}: {name} is not a text encoder; choose a sentence-transformers model")
        try:
            model = AutoModel.from_pretrained(
                info.base, revision=info.revision, dtype=torch.float32, trust_remote_code=False
            )
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise InputError(f"{key}: {name} cannot be loaded: {str(error).splitlines()[0]}") from None
        self._model, self._tokenizer = model.to(pick_device("auto")).eval(), info.tokenizer

    @torch.no_grad()
    def __call__(
        self, texts: Sequence[str], on_progress: Callable[[int, int], None] = lambda done, total: None
    ) -> NDArray[np.float32]:
        """Return unit vectors, [texts, width]."""
        vectors = np.empty((len(texts), self._model.config.hidden_size), np.float32)
        by_length = sorted(range(len(texts)), key=lambda index: len(texts[index]))  # for less padding
        for start in range(0, len(texts), _BATCH_SIZE):
            batch = by_length[start : start + _BATCH_SIZE]
            inputs = self._tokenizer(
                [texts[index] for index in batch],
                padding=True,
                truncation=True,
                max_length=MAX_TOKENS,
                return_tensors="pt",
            ).to(self._model.device)
            sums = (self._model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
            vectors[batch] = torch.nn.functional.normalize(sums).cpu().numpy()
            on_progress(start + len(batch), len(texts))
        return vectors
