import pytest

from covey.token_diff import analysis as extrapolation
from covey.token_diff import analysis as points
from covey.token_diff.analysis import Extrapolation, Replacement


def line(arm, score, failed=0, worst_score=0):
    """Ten problems of two samples each, judged by a mean."""
    return {
        "arm": arm,
        "rule": {"reward": "mine", "mean": True},
        "pass_at": None,
        "problems": 10,
        "samples": 2,
        "scores": [score] * 10,
        "failed": failed,
        "worst_score": worst_score,
        "by_problem": {"failed": [failed / 20] * 10},
    }


def test_failures_stand_beside_the_verdict_and_beat_no_wrong_response():
    """Half of each arm's responses score 1. The others score -1 in the first arm, and fail in the second."""
    wrong, failing = line(extrapolation.TUNED, 0, worst_score=-1), line(extrapolation.EXTRAPOLATED, 0.5, failed=10)
    assert points.gap(wrong, failing).mean == 0
    for sweep in (Extrapolation(grid=[], arms=[wrong, failing]), Replacement.of([wrong, failing])):
        assert sweep.verdict().endswith("failed on 10 of 20 responses (extrapolation).")
    assert "failed" not in Replacement.of([wrong, wrong]).verdict()


def test_a_gate_recovers_no_gain_by_failing():
    """The gate's responses are the base's, except that the wrong ones fail."""
    lines = [line("base", 0, worst_score=-1), line("tuned", 0.5), line("kl", 0.5, failed=10)]
    shares = [{"fired": share, "changed": share, "length": 1} for share in (0, 1, 0.5)]
    sweep = Replacement.of([point | share for point, share in zip(lines, shares, strict=True)])
    assert sweep.need("kl").fired == pytest.approx(0.95)
