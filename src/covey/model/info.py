"""What can be known of a model without loading its weights, including their digest."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from covey.errors import InputError
from covey.model.config import ModelConfig
from covey.model.vision.processors import FAMILIES, Processor, open_processor
from covey.run.result import file_digest, note_of

COMMIT = "commit:"

_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
_CACHED_FROM_BYTES = 64 * 2**20
_SAME_RUN_SECONDS = 5


def weights_identity(name: str, revision: str | None) -> str:
    """A digest of a folder's weight files, or `commit:SHA` for a hub model whose revision is resolved."""
    if not os.path.isdir(name):
        return f"{COMMIT}{revision or ''}"
    try:
        return xxhash.xxh3_128_hexdigest(" ".join(map(_cached_digest, _weight_files(name))).encode())
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be read: {error.strerror}") from None


def check_base_unchanged(user: str | Path, base: str, revision: str | None, recorded: str | None, since: Path) -> None:
    """Refuse unless `base` holds the weights that `user`, a run or an adapter, was trained from.

    Format 1 recorded no identity. There, a base that is itself a run's result must be older than the file `since`.
    """
    if recorded is not None:
        if weights_identity(base, revision) != recorded:
            raise InputError(
                f"{user} was trained from {base}, whose weights have changed since, as they do when that run is "
                f"trained further; put the earlier weights back (`covey export RUN DIR --step N` makes them from a "
                f"checkpoint), or train again from the new ones"
            )
    elif note_of(base) and any(
        file.stat().st_mtime > since.stat().st_mtime + _SAME_RUN_SECONDS for file in _weight_files(base)
    ):
        raise InputError(
            f"{user} was trained from {base}, whose weights were written later and may not be the same; put the "
            f"earlier weights back, or, if they were only copied, confirm that with `touch {since}`"
        )


def _weight_files(folder: str) -> list[Path]:
    return sorted(file for pattern in _WEIGHTS for file in Path(folder).glob(pattern))


def _cached_digest(path: Path) -> str:
    """A large file is read again only if it was written to. Unlike its mtime, its ctime cannot be set back."""
    status = path.stat()
    if status.st_size < _CACHED_FROM_BYTES:
        return file_digest(path)
    stamp = f"{status.st_size} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "covey" / "digests"
    entry = cache / xxhash.xxh3_128_hexdigest(os.fsencode(path.resolve()))
    with suppress(OSError, ValueError):
        digest, known = entry.read_text().splitlines()
        if known == stamp:
            return digest
    digest = file_digest(path)
    with suppress(OSError):  # a read-only home directory only costs time
        cache.mkdir(parents=True, exist_ok=True)
        entry.write_text(f"{digest}\n{stamp}\n")
    return digest


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    key: str
    """The setting that names it, for messages."""
    base: str
    """The hub name or folder of the full weights."""
    revision: str | None
    """On the hub, the commit, so that an adapter trained on these weights names them for good."""
    adapter: str | None
    """The hub name or folder of a LoRA adapter on them."""
    adapter_revision: str | None
    tokenizer: Any
    processor: Processor | None
    """Of a vision-language model."""
    architecture: Any
    stop_ids: frozenset[int]
    context: int | None
    """The most tokens that a prompt and its response may have together."""

    @property
    def name(self) -> str:
        return self.adapter or self.base

    def identities(self) -> dict[str, str]:
        """The identity of the `base` weights, and of any `adapter`."""
        adapter = {"adapter": weights_identity(self.adapter, self.adapter_revision)} if self.adapter else {}
        return {"base": weights_identity(self.base, self.revision), **adapter}

    @property
    def why_no_images(self) -> str:
        kind = self.architecture.model_type
        if hasattr(self.architecture, "vision_config"):
            return f"Covey cannot give images to the {kind} architecture, only to {', '.join(FAMILIES)}"
        return f"{self.name} reads only text; set model.name to a vision-language model"

    def save(self, folder: Path) -> None:
        """What a saved model needs beside its weights."""
        self.tokenizer.save_pretrained(folder)
        if self.processor is not None:
            self.processor.save(folder)


def read_model_info(config: ModelConfig, key: str = "model.name") -> ModelInfo:
    name = config.name
    if not os.path.isdir(name) and (name.startswith((".", "~")) or os.path.isabs(name) or name.count("/") > 1):
        raise InputError(f"{key}: {name} is not a folder")
    if os.path.isfile(os.path.join(name, "run.json")):
        raise InputError(f"{key}: {name} is a run folder; its trained model is {os.path.join(name, 'model')}")
    silence_transformers()
    try:
        source = _open(key, name, config.revision, config.image_processor)
    except InputError:
        raise
    except (OSError, ValueError, KeyError) as error:
        cause = str(error).strip().splitlines()[0]
        if os.path.isdir(name):
            raise InputError(f"{key}: {name} holds no model that can be loaded: {cause}") from None
        raise InputError(f"{key}: {name} is no folder, and cannot be loaded from the hub: {cause}") from None
    if source.adapter is not None and (note := note_of(source.adapter)):
        since = Path(source.adapter, "adapter_config.json")
        check_base_unchanged(source.adapter, source.base, source.revision, note.get("base"), since)
    for setting in ("image_processor", "train_vision"):
        if source.processor is None and getattr(config, setting):
            raise InputError(f"model.{setting}: is for images, but {source.why_no_images}")
    return source


def paired_model_info(tuned: ModelInfo, base: ModelInfo) -> ModelInfo:
    """The tuned model's source, for text that both models read: either's stop tokens end it, and it fits both."""
    ours, theirs = tuned.tokenizer.get_vocab(), base.tokenizer.get_vocab()
    if ours != theirs:
        _, piece = min((id, piece) for piece, id in ours.items() ^ theirs.items())
        ids = " and ".join(f"id {each[piece]}" if piece in each else "missing" for each in (theirs, ours))
        raise InputError(
            f"{base.name} and {tuned.name} have different tokenizers, so their tokens cannot be compared: "
            f"they have {len(theirs):,} and {len(ours):,} tokens, and {piece!r} is {ids}"
        )
    kinds = base.architecture.model_type, tuned.architecture.model_type
    if (base.processor or tuned.processor) and kinds[0] != kinds[1]:
        raise InputError(
            f"{base.name} is a {kinds[0]} model and {tuned.name} a {kinds[1]} one, so they do not see alike"
        )
    context = min(filter(None, (tuned.context, base.context)), default=None)
    return replace(tuned, stop_ids=tuned.stop_ids | base.stop_ids, context=context)


def silence_transformers() -> None:
    from transformers.utils import logging

    logging.disable_progress_bar()


def _open(key: str, name: str, revision: str | None, for_images: Mapping[str, Any]) -> ModelInfo:
    from transformers import AutoConfig, AutoTokenizer

    adapter = _read_json(name, "adapter_config.json", revision)
    if adapter and adapter.get("megatron_config"):  # some versions of PEFT would import any module that it names
        raise ValueError("it is an adapter for Megatron")
    base, base_revision = (adapter["base_model_name_or_path"], adapter.get("revision")) if adapter else (name, revision)
    architecture = AutoConfig.from_pretrained(base, revision=base_revision, trust_remote_code=False)
    base_revision = _commit(base, "config.json", base_revision)
    revision = _commit(name, "adapter_config.json", revision) if adapter else base_revision
    own_tokenizer = not adapter or _read_json(name, "tokenizer_config.json", revision) is not None
    place, version = (name, revision) if own_tokenizer else (base, base_revision)
    tokenizer = AutoTokenizer.from_pretrained(place, revision=version, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no tokenizer files")
    processor = None
    if architecture.model_type in FAMILIES:
        # An older processor keeps its template apart, and the tokenizer's may know nothing of pictures.
        older = _read_json(place, "chat_template.json", version) or {}
        tokenizer.chat_template = older.get("chat_template", tokenizer.chat_template)
        if adapter and not any(_read_json(name, f"{kind}processor_config.json", revision) for kind in ("pre", "")):
            place, version = base, base_revision
        read = partial(_read_json, place, revision=version)
        processor = open_processor(key, place, version, architecture, tokenizer, for_images, read)

    generation = _read_json(base, "generation_config.json", base_revision) or {}
    ends = [generation.get("eos_token_id"), getattr(architecture.get_text_config(), "eos_token_id", None)]
    stop_ids: set[int] = set()
    # As in transformers, the architecture's own ids count only where there is no generation config.
    for ids in (tokenizer.eos_token_id, ends[0] if ends[0] is not None else ends[1]):
        stop_ids.update(ids if isinstance(ids, list) else [] if ids is None else [ids])
    return ModelInfo(
        key=key,
        base=base,
        revision=base_revision,
        adapter=name if adapter else None,
        adapter_revision=revision if adapter else None,
        tokenizer=tokenizer,
        processor=processor,
        architecture=architecture,
        stop_ids=frozenset(stop_ids),
        context=getattr(architecture.get_text_config(), "max_position_embeddings", None),
    )


def _commit(name: str, file: str, revision: str | None) -> str | None:
    """The commit that a hub revision stands for now. The hub's cache names each snapshot's folder after it."""
    from transformers.utils import cached_file

    path = None if os.path.isdir(name) else cached_file(name, file, revision=revision)
    return revision if path is None else Path(path).parent.name


def _read_json(name: str, file: str, revision: str | None) -> dict[str, Any] | None:
    """Read an optional JSON file of a model, or return None if it has none. Offline, only the hub cache counts."""
    from transformers.utils import cached_file

    # A gated model may be cached. If it is not, reading its config reports the missing access.
    path = cached_file(
        name,
        file,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_gated_repo=False,
    )
    if path is None:
        return None
    with open(path, encoding="utf-8") as stream:
        return json.load(stream)
