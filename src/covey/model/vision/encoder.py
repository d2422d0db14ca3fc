"""Turns prompts with images into input embeddings and positions for a vision-language model's text decoder."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_layers import GradientCheckpointingLayer

from covey.errors import RunError
from covey.model.activation_checkpointing import recomputing_layers
from covey.model.placement import Placement
from covey.model.prefix_tree import PrefixTree, TokenIds, build_tree
from covey.model.vision.processors import Placeholder, Processor, image_placeholders
from covey.model.vision.towers import text_body, vision_modules
from covey.utils.distributed import ranks_from_env

EMBEDDING_CACHE_BYTES = 2**29  # for a frozen encoder's embeddings, in CPU memory


def trained_vision_parameters(causal_lm: Any) -> list[nn.Parameter]:
    weights = (weight for module in vision_modules(causal_lm).values() for weight in module.parameters())
    return [weight for weight in weights if weight.requires_grad]


class VisionEncoder:
    """Encodes images and inserts them into the text embeddings.

    Images are encoded one at a time, so that an embedding does not depend on the rest of the batch.
    """

    def __init__(self, causal_lm: Any, processor: Processor, placement: Placement) -> None:
        self._model, self._processor, self._placement = causal_lm, processor, placement
        self.frozen = not trained_vision_parameters(causal_lm)
        self._cache = _EmbeddingCache()
        for part in vision_modules(causal_lm).values():
            if hasattr(part, "embeddings"):
                part.embeddings.register_forward_hook(_make_contiguous)
        self._deepstack = len(getattr(causal_lm.config.vision_config, "deepstack_visual_indexes", None) or ())
        if self._deepstack and hasattr(text_body(causal_lm), "_deepstack_process"):
            text_body(causal_lm).register_forward_pre_hook(_split_deepstack, with_kwargs=True)
        else:
            self._deepstack = 0

    @property
    def bidirectional(self) -> bool:
        """Whether an image's tokens also attend to its later ones."""
        return self._processor.token_types is not None

    @property
    def activations(self) -> int:
        """The number of values kept for the backward pass per image token: its patches' input to each layer."""
        width = self._model.config.vision_config.hidden_size
        return 0 if self.frozen else self._processor.patches_per_token * len(self._layers()) * width

    def share_cache_if_equal(self, other: "VisionEncoder") -> None:
        """Share the other encoder's embedding cache if both have the same weights."""
        ours, theirs = (
            [weight for module in vision_modules(each._model).values() for weight in module.parameters()]
            for each in (self, other)
        )
        if len(ours) == len(theirs) and all(map(torch.equal, ours, theirs)):
            self._cache = other._cache

    def row(self, tree: PrefixTree) -> dict[str, Tensor]:
        """Return the decoder's `inputs_embeds` and `position_ids` for a flattened prefix tree."""
        embeddings, positions = self._inputs(tree, {})
        return {
            "inputs_embeds": self._with_encoder_gradients(embeddings[None]),
            "position_ids": positions.unsqueeze(-2),
            **self._per_layer_inputs([tree.tokens]),
        }

    def tails(self, sequences: Sequence[TokenIds], starts: Sequence[int]) -> dict[str, Tensor]:
        """Return the decoder's inputs for one flat row that holds each sequence from its start index onwards."""
        encoded: dict[Placeholder, Tensor] = {}
        parts = [
            self._inputs(build_tree([each]), encoded, start) for each, start in zip(sequences, starts, strict=True)
        ]
        embeddings, positions = zip(*parts, strict=True)
        axes = max(each.shape[:-1] for each in positions)
        tokens = [token for each, start in zip(sequences, starts, strict=True) for token in each[start:]]
        row = torch.cat([each.expand(*axes, -1) for each in positions], -1)
        return {
            "inputs_embeds": torch.cat(embeddings)[None],
            "position_ids": row.unsqueeze(-2),
            **self._per_layer_inputs([tokens]),
        }

    def padded(self, sequences: Sequence[TokenIds], side: str = "right") -> dict[str, Tensor]:
        """Return the decoder's inputs for a padded batch."""
        encoded: dict[Placeholder, Tensor] = {}
        embeddings, positions = zip(*(self._inputs(build_tree([each]), encoded) for each in sequences), strict=True)
        axes = max(each.shape[:-1] for each in positions)
        by_token = [each.expand(*axes, -1).movedim(-1, 0) for each in positions]
        padded = pad_sequence(by_token, batch_first=True, padding_side=side)
        batch = pad_sequence(list(embeddings), batch_first=True, padding_side=side)
        inputs = {
            "inputs_embeds": self._with_encoder_gradients(batch),
            "position_ids": padded.movedim(-1, 0) if axes else padded,
            **self._per_layer_inputs(sequences, side),
        }
        if (name := self._processor.token_types) is not None:
            inputs[name] = self._batch([[type(token) is Placeholder for token in each] for each in sequences], side)
        return inputs

    def _per_layer_inputs(self, rows: Sequence[Sequence[int]], side: str = "right") -> dict[str, Tensor]:
        """Return Gemma 4's per-layer embeddings, which are looked up by id. An image's tokens count as padding."""
        body = text_body(self._model)
        if not getattr(body.config, "hidden_size_per_layer_input", 0):
            return {}
        ids = [[body.config.pad_token_id if type(token) is Placeholder else token for token in row] for row in rows]
        return {"per_layer_inputs": body.get_per_layer_inputs(self._batch(ids, side), None)}

    def _batch(self, rows: Sequence[Sequence[int]], side: str) -> Tensor:
        tensors = [torch.tensor(row, dtype=torch.long, device=self._placement.device) for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_side=side)

    def _inputs(self, tree: PrefixTree, encoded: dict[Placeholder, Tensor], known: int = 0) -> tuple[Tensor, Tensor]:
        """Return embeddings, [T, D], and RoPE positions, [T] or [3, T] with M-RoPE, from index `known` onwards.

        Qwen3-VL's deepstack features follow each embedding as further columns, which are zero for text.
        """
        device, images = self._placement.device, image_placeholders(tree.tokens)
        embeddings = self._model.get_input_embeddings()(torch.tensor(tree.tokens, device=device))
        if self._deepstack:
            embeddings = nn.functional.pad(embeddings, (0, self._deepstack * embeddings.shape[1]))
        if new := [(placeholder, indices) for placeholder, indices in images if indices[-1] >= known]:
            for placeholder, _ in new:
                if placeholder not in encoded:
                    encoded[placeholder] = self._embeddings(placeholder).to(embeddings)
            all_indices = torch.tensor([index for _, indices in new for index in indices], device=device)
            embeddings = embeddings.index_copy(0, all_indices, torch.cat([encoded[each] for each, _ in new]))
        return embeddings[known:], _positions(tree, images)[..., known:].to(device)

    def _with_encoder_gradients(self, embeddings: Tensor) -> Tensor:
        """Tie the embeddings to the encoder's weights, so that a rank without images still has gradients to reduce."""
        if self.frozen or not torch.is_grad_enabled() or ranks_from_env().size == 1:
            return embeddings
        return embeddings + 0 * sum(weight.sum() for weight in trained_vision_parameters(self._model))

    def _embeddings(self, placeholder: Placeholder) -> Tensor:
        if self.frozen:
            return self._cache.get(placeholder.image.digest, lambda: self._encode(placeholder))
        return self._encode(placeholder)

    def _encode(self, placeholder: Placeholder) -> Tensor:
        # The encoder has many patches per token, so always checkpoint its activations.
        learning = not self.frozen and torch.is_grad_enabled()
        with self._placement.autocast(), recomputing_layers(self._layers() if learning else []):
            encoded = torch.cat([self._encode_part(part) for part in self._processor.pixels(placeholder.image)])
        if len(encoded) != placeholder.tokens:
            raise RunError(
                f"{placeholder.image.where} was expected to take {placeholder.tokens} tokens, "
                f"but the model's image processor and vision encoder produced {len(encoded)}"
            )
        return encoded

    def _encode_part(self, pixels: dict[str, Tensor]) -> Tensor:
        inputs = {name: tensor.to(self._placement.device) for name, tensor in pixels.items()}
        output = self._model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(output.deepstack_features if self._deepstack else ())]
        return torch.cat([torch.cat(list(level)) for level in levels], -1)

    def _layers(self) -> list[nn.Module]:
        modules = (module for part in vision_modules(self._model).values() for module in part.modules())
        return [module for module in modules if isinstance(module, GradientCheckpointingLayer)]


def _split_deepstack(decoder: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Hand the decoder the deepstack features that follow its embeddings, to add to its first layers' outputs.

    As columns of the embeddings, they pass unchanged through padding, `generate` and the model around the decoder.
    """
    joined, width = kwargs.get("inputs_embeds"), decoder.config.hidden_size
    if joined is None or joined.shape[-1] == width:
        return args, kwargs
    embeddings, *features = joined.split(width, -1)
    return args, kwargs | {
        "inputs_embeds": embeddings.contiguous(),
        "visual_pos_masks": torch.ones_like(joined[..., 0], dtype=torch.bool),
        "deepstack_visual_embeds": [each.flatten(0, 1) for each in features],
    }


def _make_contiguous(_: nn.Module, __: Any, patches: Tensor) -> Tensor:
    """Make patch embeddings contiguous. The convolution leaves them transposed, which costs a copy in every norm."""
    return patches.contiguous()


def _positions(tree: PrefixTree, images: list[tuple[Placeholder, list[int]]]) -> Tensor:
    """Return RoPE positions. With M-RoPE, image tokens get (time, row, column) offsets; text has three equal axes."""
    positions = torch.tensor(tree.positions)
    for placeholder, indices in images:
        if placeholder.grid is not None:
            positions = positions.repeat(3, 1) if positions.dim() == 1 else positions
            start, stop = indices[0], indices[-1] + 1
            cells = torch.cartesian_prod(*map(torch.arange, (1, *placeholder.grid))).T
            positions[:, start:stop] = positions[0, start] + cells
            end = next(segment.end for segment in tree.segments if start < segment.stop)
            positions[:, stop:end] -= placeholder.rope_delta
    return positions


class _EmbeddingCache:
    """An LRU cache of image embeddings. Copies of a policy share it, so the learner reuses the engine's work."""

    def __init__(self) -> None:
        self._by_digest: dict[str, Tensor] = {}
        self._bytes = 0
        self._lock = threading.Lock()

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def get(self, digest: str, encode: Callable[[], Tensor]) -> Tensor:
        if (found := self._by_digest.get(digest)) is None:
            found = encode().cpu()
        with self._lock:
            self._bytes += found.nbytes if self._by_digest.pop(digest, None) is None else 0
            self._by_digest[digest] = found
            while self._bytes > EMBEDDING_CACHE_BYTES:
                self._bytes -= self._by_digest.pop(next(iter(self._by_digest))).nbytes
        return found
