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

_BROKEN = "\ufffd"
_LONGEST_CHARACTER = 4  # bytes, and so tokens


class TokenDecoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # Some tokenizers drop a token's leading space if nothing comes before it.
        self._lead = tokenizer("a", add_special_tokens=False)["input_ids"]
        self._skipped = len(self.whole(self._lead))
        self._text = cache(lambda ids: self.whole([*self._lead, *ids])[self._skipped :])

    def whole(self, ids: Sequence[int]) -> str:
        """With its special tokens."""
        return self._tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def alone(self, id: int) -> str:
        """Part of a character is shown as the vocabulary has it, and an id with no token by its number."""
        text = self._text((id,))
        return text if text and _BROKEN not in text else f"⟨{self._tokenizer.convert_ids_to_tokens(id) or id}⟩"

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """A character of several tokens is given with the last of them."""
        pieces: list[str] = []
        start = 0
        for end in range(1, len(ids) + 1):
            text = self._text(tuple(ids[start:end]))
            unfinished = text.endswith(_BROKEN) and end < len(ids) and end - start < _LONGEST_CHARACTER
            pieces.append("" if unfinished else text)
            start = start if unfinished else end
        return pieces


ALTERNATIVES = 5
_PASS_TOKENS = 2048


def texts_of(group: Group, author: Author, speller: TokenDecoder) -> Iterator[DiffText]:
    """One for each turn."""
    for episode, outcome in zip(group.episodes, group.outcomes, strict=True):
        for number, turn in enumerate(episode.turns):
            yield DiffText(
                problem_id=group.problem.id,
                author=author,
                turn=number,
                outcome=outcome,
                failed=bool(episode.failed),
                truncated=turn.truncated,
                prompt=speller.whole(turn.prompt_ids),
                response=turn.text,
                prompt_ids=turn.prompt_ids,
                response_ids=turn.response_ids,
            )


def score_texts(pair: "ModelPair", texts: Sequence[DiffText], speller: TokenDecoder) -> Iterator[ScoredText]:
    for batch in _passes(texts, pair.base.shares_prefixes):
        columns = {name: iter(values) for name, values in _figures(pair, batch, speller).items()}
        for text in batch:
            own: dict[str, Any] = {
                name: list(islice(values, len(text.response_ids))) for name, values in columns.items()
            }
            yield ScoredText(**vars(text), tokens=speller.pieces(text.response_ids), **own)


def _passes(texts: Sequence[DiffText], shares_prefixes: bool) -> Iterator[Sequence[DiffText]]:
    start = tokens = 0
    for end, text in enumerate(texts):
        repeats = shares_prefixes and end > start and text.prompt_ids == texts[end - 1].prompt_ids
        size = len(text.response_ids) + (0 if repeats else len(text.prompt_ids))
        if end > start and tokens + size > _PASS_TOKENS:
            yield texts[start:end]
            start, tokens, size = end, 0, len(text.prompt_ids) + len(text.response_ids)
        tokens += size
    yield texts[start:]


def _figures(pair: "ModelPair", texts: Sequence[DiffText], speller: TokenDecoder) -> dict[str, list[Any]]:
    """For all their response tokens in a row."""
    from covey.model.memory import explaining_out_of_memory
    from covey.model.pair import entropy

    columns: dict[str, list[Any]] = {name: [] for name in ScoredText.__annotations__ if name != "tokens"}
    if not (written := [text for text in texts if text.response_ids]):
        return columns
    with explaining_out_of_memory("out of memory while scoring; use shorter responses"):
        for both, tokens in pair.contrasts(written):
            base, tuned = both.at(tokens)
            if (base + tuned).isnan().any():
                raise RunError("a model's logits are not finite, so its tokens cannot be scored")
            figures = {
                "delta_logp": tuned - base,
                "base_logp": base,
                "tuned_logp": tuned,
                "base_entropy": entropy(both.base),
                "tuned_entropy": entropy(both.tuned),
                "kl_tuned_base": both.kl_tuned_base(),
                "kl_base_tuned": both.kl_base_tuned(),
            }
            for name, values in figures.items():
                columns[name] += values.tolist()
            for name, logprobs in (("base_top", both.base), ("tuned_top", both.tuned)):
                top, ids = logprobs.topk(min(ALTERNATIVES, logprobs.shape[1]))
                columns[name] += [
                    [(id, speller.alone(id), float(f"{p:.6g}")) for id, p in zip(*position, strict=True)]
                    for position in zip(ids.tolist(), top.exp().tolist(), strict=True)
                ]
    return columns
