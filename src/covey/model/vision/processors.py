"""How each family of vision-language models turns an image into pixels and placeholder tokens.

How each family of vision-language models turns a picture into tokens and pixels.

Transformers' whole processors need torchvision, for video. Only their image processors are used, in the Pillow form.
"""

import json
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

from covey.data import images as decoding
from covey.data.images import ImageRef
from covey.errors import InputError, unknown


def _by_picture_too(compare: Callable[[Any, Any], bool]) -> Callable[["Placeholder", Any], Any]:
    def method(self: "Placeholder", other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        digest = other.picture.digest if isinstance(other, Placeholder) else ""
        return compare((int(self), self.picture.digest), (int(other), digest))

    return method


class Placeholder(int):
    """The model's image token, knowing its picture.

    To a tensor, a tokenizer or JSON it is that token's id. But it equals only the placeholders of the same picture, so
    whatever shares work between equal tokens keeps two pictures apart. The bare id, which a user may write and a model
    may sample, is an ordinary token.
    """

    picture: ImageRef
    tokens: int
    """How many stand for the picture."""
    grid: tuple[int, int] | None
    """Their rows and columns, if the model's rotary positions go by those."""

    @classmethod
    def of(cls, id: int, picture: ImageRef, tokens: int, grid: tuple[int, int] | None) -> Self:
        made = cls(id)
        made.picture, made.tokens, made.grid = picture, tokens, grid
        return made

    __eq__ = _by_picture_too(operator.eq)
    __ne__ = _by_picture_too(operator.ne)
    __lt__ = _by_picture_too(operator.lt)
    __le__ = _by_picture_too(operator.le)
    __gt__ = _by_picture_too(operator.gt)
    __ge__ = _by_picture_too(operator.ge)

    def __hash__(self) -> int:
        return hash(self.picture.digest)

    @property
    def lag(self) -> int:
        """A grid takes as many positions as its longer side, so the text after it is behind its place by the rest."""
        return 0 if self.grid is None else self.tokens - max(self.grid)


def image_placeholders(tokens: Sequence[int]) -> list[tuple[Placeholder, list[int]]]:
    """Each picture with its places, in a sequence or in a prefix tree's row, which never branches inside one."""
    found: list[tuple[Placeholder, list[int]]] = []
    for place, token in enumerate(tokens):
        if type(token) is Placeholder:
            if not found or len(found[-1][1]) == found[-1][0].tokens:
                found.append((token, []))
            found[-1][1].append(place)
    return found


def rope_delta(tokens: Sequence[int]) -> int:
    """By how much the rotary positions of what follows are less than its places."""
    return sum(placeholder.lag for placeholder, _ in image_placeholders(tokens))


_SETTINGS_FILE, _VIDEO_FILE = "processor_config.json", "video_preprocessor_config.json"
_KEY = "model.image_processor"


class Processor(ABC):
    settings: ClassVar[tuple[str, ...]]
    """The image processor's arguments that a user may set."""
    tower: ClassVar[tuple[str, ...]]
    """The model's modules that lead from pixels to embeddings."""

    def __init__(self, images: Any, architecture: Any, tokenizer: Any, files: Mapping[str, Any]) -> None:
        self._images, self._architecture, self._files = images, architecture, dict(files)
        self.id: int = architecture.image_token_id
        self.mark: str = tokenizer.convert_ids_to_tokens(self.id)
        """What a chat template writes for a picture."""
        if self.mark is None:
            raise ValueError("its tokenizer has no image token")

    @abstractmethod
    def written(self, picture: ImageRef) -> tuple[str, Placeholder]:
        """The text that takes the place of the picture's mark, and the token for each mark in that. Decodes nothing."""

    @abstractmethod
    def pixels(self, picture: ImageRef) -> list[dict[str, Any]]:
        """The arguments of `get_image_features`, for each part of the picture that the tower reads by itself."""

    @property
    @abstractmethod
    def patches_a_token(self) -> int: ...

    def save(self, folder: Path) -> None:
        """Beside the tokenizer's files, these are what `AutoProcessor` loads."""
        from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

        self._images.save_pretrained(folder)
        # An adapter's folder has no architecture to tell the class by.
        named = {"processor_class": PROCESSOR_MAPPING_NAMES[self._architecture.model_type]}
        for name, content in (self._files | {_SETTINGS_FILE: named | self._files.get(_SETTINGS_FILE, {})}).items():
            own = {"image_processor": json.loads(self._images.to_json_string())} if "image_processor" in content else {}
            (folder / name).write_text(json.dumps(content | own, indent=2) + "\n", encoding="utf-8")


class _Tiles(Processor):
    """SmolVLM: square tiles, each with its label, and then the whole picture as one more."""

    settings = ("do_image_splitting", "size", "max_image_size")
    tower = ("model.vision_model", "model.connector")
    _FENCE = "<fake_token_around_image>"

    def __init__(self, images: Any, architecture: Any, tokenizer: Any, files: Mapping[str, Any]) -> None:
        super().__init__(images, architecture, tokenizer, files)
        if not isinstance(images.do_image_splitting, bool):
            raise InputError(f"{_KEY}.do_image_splitting: should be true or false")
        self._longest, self._side = (_longest_edge(images, name) for name in ("size", "max_image_size"))
        pixels_a_token = architecture.vision_config.patch_size * architecture.scale_factor
        if self._side % pixels_a_token:
            raise InputError(f"{_KEY}.max_image_size: this model needs a multiple of {pixels_a_token} pixels")
        self._tokens = (self._side // pixels_a_token) ** 2
        self._files[_SETTINGS_FILE] = files.get(_SETTINGS_FILE, {}) | {"image_seq_len": self._tokens}

    def written(self, picture: ImageRef) -> tuple[str, Placeholder]:
        rows, columns = self._tiling(*picture.size)
        tile = self.mark * self._tokens
        lines = [
            "".join(f"{self._FENCE}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        ]
        whole = f"{self._FENCE}<global-img>{tile}{self._FENCE}"
        text = "\n".join([*lines, "", whole]) if lines else whole
        return text, Placeholder.of(self.id, picture, (rows * columns + 1) * self._tokens, None)

    def pixels(self, picture: ImageRef) -> list[dict[str, Any]]:
        tiles = self._images([[picture.open()]], return_tensors="pt")["pixel_values"]
        return [{"pixel_values": tile} for tile in tiles.split(1, dim=1)]

    @property
    def patches_a_token(self) -> int:
        return self._architecture.scale_factor**2

    def _tiling(self, width: int, height: int) -> tuple[int, int]:
        """Rows and columns. The image processor's own count is wrong unless `size` is a whole number of tiles."""
        import numpy as np
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        if not self._images.do_image_splitting:
            return 0, 0
        if self._images.do_resize:
            height, width = get_resize_output_image_size(np.broadcast_to(0, (3, height, width)), self._longest)
        along, aspect = math.ceil(max(width, height) / self._side), width / height
        length = along * self._side
        across = math.ceil(int(length / aspect if width >= height else length * aspect) / self._side)
        return (0, 0) if along == 1 else (across, along) if width >= height else (along, across)


class _Grid(Processor):
    """Qwen2.5-VL: the picture at about its own size, as a grid of tokens."""

    settings = ("min_pixels", "max_pixels")
    tower = ("model.visual",)

    def __init__(self, images: Any, architecture: Any, tokenizer: Any, files: Mapping[str, Any]) -> None:
        super().__init__(images, architecture, tokenizer, files)
        self._bounds = least, most = images.size.shortest_edge, images.size.longest_edge
        if not (type(least) is type(most) is int and 0 < least <= most):
            raise InputError(f"{_KEY}: min_pixels, {least!r}, should be a whole number from 1 to max_pixels, {most!r}")

    def written(self, picture: ImageRef) -> tuple[str, Placeholder]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        side = self._images.patch_size * self._images.merge_size
        height, width = smart_resize(picture.size[1], picture.size[0], side, *self._bounds)
        rows, columns = height // side, width // side
        return self.mark * (rows * columns), Placeholder.of(self.id, picture, rows * columns, (rows, columns))

    def pixels(self, picture: ImageRef) -> list[dict[str, Any]]:
        return [dict(self._images([picture.open()], return_tensors="pt"))]

    @property
    def patches_a_token(self) -> int:
        return self._images.merge_size**2


FAMILIES: dict[str, type[Processor]] = {"idefics3": _Tiles, "smolvlm": _Tiles, "qwen2_5_vl": _Grid}


def vision_modules(causal_lm: Any) -> dict[str, Any]:
    """The vision encoder and its projection, by name. Any other model or module has none."""
    family = FAMILIES.get(getattr(getattr(causal_lm, "config", None), "model_type", ""))
    if family is None or "lm_head" not in causal_lm._modules:
        return {}
    return {name: causal_lm.get_submodule(name) for name in family.tower}


def open_processor(
    key: str,
    place: str,
    revision: str | None,
    architecture: Any,
    tokenizer: Any,
    settings: Mapping[str, Any],
    read_json: Callable[[str], dict[str, Any] | None],
) -> Processor:
    from transformers import AutoImageProcessor

    family = FAMILIES[architecture.model_type]
    try:
        decoding.pillow()
    except InputError as error:
        raise InputError(f"{key}: {place} is a vision-language model, which {error}") from None
    for name in settings:
        if name not in family.settings:
            raise InputError(f"{_KEY}: {unknown('setting', name, family.settings)}")
    try:
        images = AutoImageProcessor.from_pretrained(
            place, revision=revision, backend="pil", trust_remote_code=False, **settings
        )
    except (ValueError, TypeError) as error:
        raise InputError(f"{_KEY if settings else key}: {str(error).splitlines()[0]}") from None
    files = {name: content for name in (_SETTINGS_FILE, _VIDEO_FILE) if (content := read_json(name))}
    return family(images, architecture, tokenizer, files)


def _longest_edge(images: Any, setting: str) -> int:
    size = getattr(images, setting)
    edge = size.get("longest_edge") if hasattr(size, "get") else None
    if type(edge) is not int or edge < 1:
        raise InputError(f"{_KEY}.{setting}: should be a table such as {{ longest_edge = 512 }}")
    return edge
