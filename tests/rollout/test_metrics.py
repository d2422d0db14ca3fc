import pytest

from covey.rollout.metrics import distinct_answers, final_answer, reward_variety
from covey.types import Episode, Group, Problem, Turn


def group(texts=None, weights=None, **rewards):
    rows = [dict(zip(rewards, values, strict=True)) for values in zip(*rewards.values(), strict=True)]
    rows, texts = rows or [{}] * len(texts), texts or [""] * len(rows)
    blank = {"prompt_ids": (), "response_ids": (), "logprobs": (), "entropies": (), "policy_version": 0}
    episodes = tuple(
        Episode(turns=(Turn(text=text, truncated=False, **blank),), rewards=row)
        for text, row in zip(texts, rows, strict=True)
    )
    weights = weights or dict.fromkeys(rewards, 1.0)
    return Group(problem=Problem(id="p", prompt="?"), episodes=episodes, reward_weights=weights, outcomes=())


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("40 + 45 = 85.", "85"),
        (r"So \boxed{x + 1}, by step 3", "x+1"),
        ("<think><answer>7</answer></think><answer>1 + 2</answer>", "1+2"),
        ("<tool_call>f(1)</tool_call>", "<tool_call>f(1)</tool_call>"),
        ("no idea", "noidea"),
    ],
)
def test_final_answer(text, answer):
    assert final_answer(text) == answer


def test_answers_are_counted_whatever_their_wording():
    assert distinct_answers([group(["It is 5.", "5", r"\boxed{5}", "6"]), group(["1", "2", "3", "4"])]) == 0.75


def test_summing_gives_two_different_responses_one_advantage():
    # The totals are 1, 1, 1 and 2. Decoupled, the rare reward counts for more: z is ±0.87 against 0.5 and −1.5.
    figures = reward_variety([group(correct=[1, 0, 0, 1], short=[0, 1, 1, 1])])
    assert (figures["advantages/summed"], figures["advantages/decoupled"]) == (2, 3)
    assert figures["reward_spread/correct"] == pytest.approx(3**-0.5)
    assert figures["reward_spread/short"] == pytest.approx(0.5)


def test_missing_constant_and_unweighted_rewards():
    figures = reward_variety([group(a=[1, None, 0], b=[0.1 + 0.2, 0.3, 0.3])])
    assert figures["reward_spread/a"] == pytest.approx(0.5**0.5)
    assert (figures["reward_varies/a"], figures["reward_varies/b"]) == (1, 0)
    assert reward_variety([group(weights={"a": 1.0, "b": 0.0}, a=[1, 0], b=[0, 1])]) == {}
