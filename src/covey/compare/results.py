"""Everything that a comparison's text, JSON and page show. `dataclasses.asdict` of it is `comparison.json`."""

from dataclasses import dataclass, field
from typing import Literal

Interval = tuple[float, float]
Decision = Literal["higher", "lower", "undetected", "unconfirmed", "untested"]


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A mean over seeds, with its 95% interval. After training, one seed gives no interval."""

    mean: float
    interval: Interval | None


@dataclass(frozen=True, kw_only=True)
class Difference:
    """An arm less the baseline, paired by seed and by problem. With one seed it is "untested", and has only a mean."""

    mean: float
    call: Decision
    interval: Interval | None = None
    """The intervals of all the arms hold together 95% of the time. A call is made only if it leaves out 0."""
    p: float | None = None
    """Adjusted for the number of arms."""
    detectable: float | None = None
    """The smallest true gap that would have been found 80% of the time."""
    seed_error: float | None = None
    """The standard error on these very problems: from training seeds and from sampling."""
    problem_error: float | None = None
    """What the choice of problems adds to it, in quadrature."""
    doubt: "Doubt | None" = None
    """Set if the call is "unconfirmed" because the gap may be the luck of the tuning."""
    bias: str | None = None
    """Set if the call is "unconfirmed" because something else may have opened the gap, which it names."""


@dataclass(frozen=True, kw_only=True)
class Doubt:
    """A tuned value at which the arm that is behind has not been shown to be behind."""

    arm: str
    value: str
    difference: Difference | None
    """The difference with that arm trained at this value. None if there are no such runs."""


@dataclass(frozen=True, kw_only=True)
class Measure:
    """One held-out figure of one arm."""

    share: bool
    """Whether it runs from 0 to 1, and is shown as a percentage."""
    before: Estimate | None
    after: Estimate
    by_seed: tuple[float, ...]
    difference: Difference | None
    """None for the baseline, and where the two arms grade this measure differently."""


@dataclass(frozen=True, kw_only=True)
class Curve:
    """The mean over seeds and its 95% band, at 200 points or fewer. With one seed, `low` and `high` are the mean."""

    steps: tuple[int, ...]
    seconds: tuple[float, ...]
    """Training time up to each step, without evaluation."""
    mean: tuple[float, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """A search on one seed and the validation split."""

    scores: dict[str, float | None]
    """By the setting as it was tried ("train.learning_rate=1e-4"). None where the run failed."""
    picked: str
    at_edge: bool
    keys: tuple[str, ...] = ()
    """The settings that were searched."""
    rechecks: dict[str, str] = field(default_factory=dict)
    """For each other value at which all seeds were trained to confirm a call, their folder inside the arm's."""


@dataclass(frozen=True, kw_only=True)
class ArmFinding:
    """One kind of finding: the words of the first run that has it, and the seeds that do."""

    kind: str
    text: str
    advice: str
    seeds: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Arm:
    name: str
    seeds: tuple[int, ...]
    runs: tuple[str, ...]
    """Each seed's run folder."""
    measures: dict[str, Measure]
    """By name: "accuracy", "pass@K", "reward/NAME" and "length"; with several test sets, "accuracy/SET" too."""
    training: dict[str, Estimate]
    """Over the steps of a run: the mean "entropy", "grad_norm" and "length", the gradient norm's standard deviation
    "grad_norm_std", and the total "seconds"."""
    curves: dict[str, Curve]
    """Held-out "accuracy", and the "reward", "entropy", "grad_norm" and "length" of training."""
    responses: int = 0
    """In the last evaluations of all its seeds."""
    failed: int | None = 0
    """Those of them on which a reward or an environment raised an error or timed out. None if a run of format 1
    counted them as ungraded."""
    ungraded: int = 0
    """Those of them that have no outcome, and so are in no accuracy."""
    findings: tuple[ArmFinding, ...] = ()
    tuning: Tuning | None = None
    control: bool = False
    """Whether it was trained on a random reward."""


@dataclass(frozen=True, kw_only=True)
class FailedRun:
    """A run that did not finish, and so is in no figure."""

    arm: str
    run: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Comparison:
    verdict: tuple[str, ...]
    """In plain words: a sentence for each arm after the first, and any about the whole."""
    measure: str
    """The key of `Arm.measures` that decides."""
    problems: int
    arms: tuple[Arm, ...]
    """The first is the baseline."""
    settings: dict[str, dict[str, str]]
    """Every resolved setting in which the arms differ: by key, then by arm, its value as text."""
    warnings: tuple[str, ...] = ()
    failures: tuple[FailedRun, ...] = ()
    format: int = 1
