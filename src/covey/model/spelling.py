"""Tokens as text, one by one."""

from collections.abc import Sequence
from functools import cache
from typing import Any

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
