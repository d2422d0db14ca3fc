import pytest

from covey.rewards.format import Length
from covey.types import Problem, Response


@pytest.mark.parametrize(
    ("max_tokens", "tokens", "truncated", "expected"),
    [(3, 2, False, 1), (3, 3, False, 1), (3, 4, False, 0), (3, 3, True, 0), (None, 999, False, 1), (None, 1, True, 0)],
)
def test_length_pays_for_ending_within_the_limit(max_tokens, tokens, truncated, expected):
    response = Response(problem=Problem(id="p", prompt="Q"), text="", token_ids=[0] * tokens, truncated=truncated)
    assert Length(max_tokens=max_tokens).score(response) == expected
