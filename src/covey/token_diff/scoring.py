"""Scoring responses with two models, and decoding their tokens one by one."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, Any

from covey.errors import RunError
from covey.token_diff.records import Author, DiffText, ScoredText
from covey.types import Group

if TYPE_CHECKING:
    from covey.model.pair import ModelPair

_REPLACEMENT_CHARACTER = "\ufffd"
_MAX_TOKENS_PER_CHARACTER = 4  # a character has at most four bytes in UTF-8
_TOP_K = 5  # alternatives recorded per position and model
_PASS_TOKENS = 2048  # per forward pass


class TokenDecoder:
    """Decodes token ids for display, exactly as written and with special tokens kept."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # Some tokenizers drop a token's leading space if nothing comes before it.
        self._prefix_ids = tokenizer("a", add_special_tokens=False)["input_ids"]
        self._prefix_length = len(self.whole(self._prefix_ids))
        self._text = cache(lambda ids: self.whole([*self._prefix_ids, *ids])[self._prefix_length :])

    def whole(self, ids: Sequence[int]) -> str:
        """Decode a sequence as one text."""
        return self._tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def alone(self, id: int) -> str:
        """Decode one token. A partial character is shown as its vocabulary entry, and an unused id as its number."""
        text = self._text((id,))
        return (
            text
            if text and _REPLACEMENT_CHARACTER not in text
            else f"⟨{self._tokenizer.convert_ids_to_tokens(id) or id}⟩"
        )

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Return one string per token. A character that spans several tokens is given with the last of them."""
        pieces: list[str] = []
        start = 0
        for end in range(1, len(ids) + 1):
            text = self._text(tuple(ids[start:end]))
            unfinished = (
                text.endswith(_REPLACEMENT_CHARACTER) and end < len(ids) and end - start < _MAX_TOKENS_PER_CHARACTER
            )
            pieces.append("" if unfinished else text)
            start = start if unfinished else end
        return pieces


def texts_of(group: Group, author: Author, decoder: TokenDecoder) -> Iterator[DiffText]:
    """Yield one text to score for each turn of each of the group's episodes, or for each piece of one that forks."""
    for episode, outcome in zip(group.episodes, group.outcomes, strict=True):
        for number, turn in enumerate(piece for whole in episode.turns for piece in whole.pieces or (whole,)):
            yield DiffText(
                problem_id=group.problem.id,
                author=author,
                turn=number,
                outcome=outcome,
                failed=bool(episode.failed),
                truncated=turn.truncated,
                prompt=decoder.whole(turn.prompt_ids),
                response=turn.text,
                prompt_ids=turn.prompt_ids,
                response_ids=turn.response_ids,
            )


def score_texts(pair: "ModelPair", texts: Sequence[DiffText], decoder: TokenDecoder) -> Iterator[ScoredText]:
    """Score every response token with both models, and yield the texts in their original order."""
    for batch in _batches(texts, pair.base.shares_prefixes):
        columns = {name: iter(values) for name, values in _token_metrics(pair, batch, decoder).items()}
        for text in batch:
            own: dict[str, Any] = {
                name: list(islice(values, len(text.response_ids))) for name, values in columns.items()
            }
            yield ScoredText(**vars(text), tokens=decoder.pieces(text.response_ids), **own)


def _batches(texts: Sequence[DiffText], shares_prefixes: bool) -> Iterator[Sequence[DiffText]]:
    """Split texts into batches of about `_PASS_TOKENS` tokens. A prompt that the model can share counts once."""
    start = tokens = 0
    for end, text in enumerate(texts):
        repeats = shares_prefixes and end > start and text.prompt_ids == texts[end - 1].prompt_ids
        size = len(text.response_ids) + (0 if repeats else len(text.prompt_ids))
        if end > start and tokens + size > _PASS_TOKENS:
            yield texts[start:end]
            start, tokens, size = end, 0, len(text.prompt_ids) + len(text.response_ids)
        tokens += size
    yield texts[start:]


def _token_metrics(pair: "ModelPair", texts: Sequence[DiffText], decoder: TokenDecoder) -> dict[str, list[Any]]:
    """Compute each per-token field of `ScoredText`, as one flat list over the response tokens of all the texts."""
    from covey.model.memory import explaining_out_of_memory
    from covey.model.pair import entropy

    columns: dict[str, list[Any]] = {name: [] for name in ScoredText.__annotations__ if name != "tokens"}
    if not (non_empty := [text for text in texts if text.response_ids]):
        return columns
    with explaining_out_of_memory("out of memory while scoring; use shorter responses"):
        for both, tokens in pair.contrasts(non_empty):
            base, tuned = both.at(tokens)
            if (base + tuned).isnan().any():
                raise RunError(
                    "a model's logits are not finite, so its tokens cannot be scored; check its weights for NaN"
                )
            metrics = {
                "delta_logp": tuned - base,
                "base_logp": base,
                "tuned_logp": tuned,
                "base_entropy": entropy(both.base),
                "tuned_entropy": entropy(both.tuned),
                "kl_tuned_base": both.kl_tuned_base(),
                "kl_base_tuned": both.kl_base_tuned(),
            }
            for name, values in metrics.items():
                columns[name] += values.tolist()
            for name, logprobs in (("base_top", both.base), ("tuned_top", both.tuned)):
                top, ids = logprobs.topk(min(_TOP_K, logprobs.shape[1]))
                columns[name] += [
                    [(id, decoder.alone(id), float(f"{p:.6g}")) for id, p in zip(*position, strict=True)]
                    for position in zip(ids.tolist(), top.exp().tolist(), strict=True)
                ]
    return columns
