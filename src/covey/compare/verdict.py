"""The answer in plain words."""

from collections.abc import Sequence

from covey.compare.results import Arm, Difference, Doubt, FailedRun, Interval
from covey.compare.scores import ACCURACY, LENGTH


def verdict(arms: Sequence[Arm], measure: str, failures: Sequence[FailedRun]) -> tuple[str, ...]:
    baseline, *others = arms
    sentences = [_sentence(arm, baseline, measure) + _not_graded(arm, baseline) for arm in others]
    if not others:
        sentences.append(
            f"{baseline.name} is the only arm, so there is nothing to compare it with.{_not_graded(baseline)}"
        )
    if failures:
        names = ", ".join(dict.fromkeys(failure.arm for failure in failures))
        sentences.append(f"Runs of {names} did not finish and are left out, which may flatter those that did.")
    return tuple(sentences)


def label(measure: str, share: bool) -> str:
    if measure.startswith(ACCURACY) and not share:
        return measure.replace(ACCURACY, "score", 1)  # the success rule is a reward's mean
    return measure.capitalize() if measure.startswith("pass@") else measure


def gap(value: float, share: bool, sign: str = "+") -> str:
    """A difference: of shares, in percentage points."""
    return f"{100 * value:{sign}.1f}" if share else format_value(value, sign)


def gap_range(interval: Interval, share: bool) -> str:
    return f"{gap(interval[0], share)} to {gap(interval[1], share)}"


def reachable(difference: Difference, share: bool) -> float | None:
    """The detectable gap, unless no gap between shares could be that wide."""
    return None if share and (difference.detectable or 0) > 1 else difference.detectable


def format_value(value: float, sign: str = "") -> str:
    return f"{value:{sign}.0f}" if 100 <= abs(value) < 1e9 else f"{value:{sign}.3g}"


def _not_graded(*arms: Arm) -> str:
    """Sentences that count the arms' failed and ungraded responses, if there are any."""
    text = ""
    if any(arm.failed for arm in arms):
        counts = " and ".join(f"{arm.failed or 0:,} of {arm.responses:,} responses of {arm.name}" for arm in arms)
        text += f" A reward or an environment failed on {counts}."
    if any(arm.ungraded for arm in arms):
        counts = " and ".join(f"{arm.ungraded:,} of {arm.responses:,} responses of {arm.name}" for arm in arms)
        text += f" The accuracy leaves out {counts}, which were not graded."
    return text


def _doubt(doubt: Doubt, share: bool, unit: str) -> str:
    if (again := doubt.difference) is None or again.interval is None:
        return f"{doubt.arm} has too few finished runs at {doubt.value} to rule out that its pick was unlucky"
    size = f"{gap(again.mean, share)}{unit} ({gap_range(again.interval, share)})"
    return f"with {doubt.arm} trained at {doubt.value} it is {size}"


def _sentence(arm: Arm, baseline: Arm, measure: str) -> str:
    share, difference = arm.measures[measure].share, arm.measures[measure].difference
    name, unit = label(measure, share), " points" if share else " tokens" if measure == LENGTH else ""
    if difference is None:
        return f"{arm.name} and {baseline.name} have no graded problem in common."
    size = f"{gap(difference.mean, share)}{unit}"
    if difference.interval is None and measure != LENGTH and None in (arm.failed, baseline.failed):
        return (
            f"{arm.name} against {baseline.name} in {name}: {size}. No winner is called, because runs of format 1 "
            f"left out the responses on which a reward failed, which flatters the arm that has more of them."
        )
    if difference.interval is None:
        lack = "seed" if min(len(arm.seeds), len(baseline.seeds)) < 2 else "problem"
        return (
            f"{arm.name} against {baseline.name} in {name}: {size}. "
            f"One {lack} cannot tell that from noise, so no winner is called."
        )
    size += f" ({gap_range(difference.interval, share)})"
    if difference.bias:
        return f"No winner between {arm.name} and {baseline.name} in {name}. The gap is {size}, but {difference.bias}."
    if difference.doubt:
        return (
            f"No winner between {arm.name} and {baseline.name} in {name}. At the values that tuning picked, the gap "
            f"is {size}, but {_doubt(difference.doubt, share, unit)}."
        )
    if difference.call != "undetected":
        words = ("longer", "shorter") if measure == LENGTH else ("better", "worse")
        return f"{arm.name} is {words[difference.call == 'lower']} than {baseline.name} in {name}: {size}."
    opening = f"No detectable difference between {arm.name} and {baseline.name} in {name}"
    if difference.detectable is None:
        return f"{opening}: they score the same on every seed and problem."
    if reachable(difference, share) is None:
        return f"{opening}: {size}. With so few seeds and problems, no gap would have been found reliably."
    smallest = f"{gap(difference.detectable, share, sign='')}{unit}"
    return f"{opening}: {size}. The smallest gap that it would have found 80% of the time is {smallest}."
