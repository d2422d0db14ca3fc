"""Sweeps of two-model decoding: selective replacement, and extrapolation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covey.config.schema import Config
from covey.engine.config import Gate, GuideConfig
from covey.reporting.terminal import estimate
from covey.rollout.worker import RolloutWorker
from covey.run.files import to_json
from covey.run.reader import Run
from covey.token_diff import analysis as extrapolation
from covey.token_diff.analysis import Extrapolation, Line, Replacement, threshold
from covey.token_diff.records import ScoredText
from covey.token_diff.report import write_extrapolation, write_replacement
from covey.token_diff.scoring import TokenDecoder, score_texts, texts_of
from covey.training.evaluate import graded_line, set_up_test
from covey.training.evaluator import sample_for_evaluation
from covey.training.setup import Setup
from covey.training.trained_model import refuse_to_overwrite, with_eval
from covey.utils.malloc import reusing_memory

if TYPE_CHECKING:
    from covey.model.pair import ModelPair

_ALWAYS = GuideConfig(gate="random", tau=1, gamma=0)
_CALIBRATION_PROBLEMS = 256


@dataclass(frozen=True)
class _Sweep:
    """Each evaluation is saved as it comes."""

    setup: Setup
    pair: "ModelPair"
    log: Path

    def alone(self, arm: str, name: str, tuned: bool) -> Line:
        sampler = self.setup.sampler_of(self.pair.tuned if tuned else self.pair.base, self.pair.vocabulary)
        return self._measure(arm, name, sampler, None)

    def guided(self, arm: str, name: str, guide: GuideConfig) -> Line:
        return self._measure(arm, name, self.setup.guided_sampler(self.pair, guide), guide)

    def _measure(self, arm: str, name: str, sampler: RolloutWorker, guide: GuideConfig | None) -> Line:
        setup = _with_eval(self.setup, guide=guide)
        line: dict[str, Any] = {"arm": arm, **graded_line(setup, sampler, name)}
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with open(self.log, "a", encoding="utf-8") as file:
            print(to_json(line), file=file)
        how = f" at τ = {guide.tau:.3g}, γ = {guide.gamma:g}, fired {line['fired']:.1%}" if guide else ""
        setup.progress.say(f"{name}, {arm}{how}: {estimate(line)}")
        return line


def sweep_replacement(
    config: Config, run: Run | None, out: Path, gates: Sequence[Gate], rates: Sequence[float]
) -> list[Replacement]:
    refuse_to_overwrite(out, "replace.jsonl", "replace.html")
    with set_up_test(config, run) as setup, reusing_memory():
        assert setup.base is not None
        sweep, results = _Sweep(setup, setup.load_pair(), out / "replace.jsonl"), []
        for name, problems in setup.data.tests.items():
            setup.progress.say(f"{2 + len(gates) * len(rates)} evaluations of {len(problems)} problems on {name}.")
            tuned = sweep.guided("tuned", name, _ALWAYS)  # first, as its rewards say best how to judge them
            lines = [sweep.alone("base", name, tuned=False), tuned]
            samples = _base_samples(sweep, name)
            for gate, rate in product(gates, sorted(rates)):
                guide = GuideConfig(gate=gate, tau=threshold(gate, rate, samples), gamma=0)
                lines.append(sweep.guided(gate, name, guide))
            results.append(Replacement.of(lines))
        write_replacement(results, setup.base.name, setup.source.name, out / "replace.html")
        return results


def _base_samples(sweep: _Sweep, name: str) -> list[ScoredText]:
    """One a problem, to set thresholds by. Whether they are right plays no part."""
    setup, pair = _with_eval(sweep.setup, samples=1), sweep.pair
    problems = list(setup.data.tests[name])[:_CALIBRATION_PROBLEMS]
    groups = sample_for_evaluation(setup, setup.sampler_of(pair.base, pair.vocabulary), problems)
    speller = TokenDecoder(setup.source.tokenizer)
    texts = [text for group in groups for text in texts_of(group, "base", speller)]
    return [replace(scored, base_top=(), tuned_top=()) for scored in score_texts(pair, texts, speller)]


def sweep_extrapolation(
    config: Config, run: Run | None, out: Path, gammas: Sequence[float], taus: Sequence[float], grid_samples: int | None
) -> list[Extrapolation]:
    refuse_to_overwrite(out, "extrapolate.jsonl", "extrapolate.html")
    guides = [GuideConfig.read({"gamma": gamma, "tau": tau}) for gamma, tau in product(gammas, taus)]
    with (
        set_up_test(config, run, validate=True) as tuning,
        set_up_test(config, run) as setup,
        reusing_memory(),
    ):
        assert setup.base is not None
        sweep = _Sweep(setup, setup.load_pair(), out / "extrapolate.jsonl")
        setup.progress.say(f"{len(guides)} evaluations on the validation split, then 4 on each test set.")
        search = replace(sweep, setup=_with_eval(tuning, samples=grid_samples or config.eval.samples))
        grid = [search.guided("search", "validation", guide) for guide in guides]
        picked = GuideConfig(**extrapolation.pick(grid)["guide"])
        results = [Extrapolation(grid=grid, arms=_test_arms(sweep, name, picked)) for name in setup.data.tests]
        write_extrapolation(results, setup.base.name, setup.source.name, out / "extrapolate.html")
        return results


def _test_arms(sweep: _Sweep, name: str, picked: GuideConfig) -> list[Line]:
    """Beside the tuned model, two controls: the gate without extrapolating, and the sharpening without the base."""
    config = sweep.setup.config
    arms = [sweep.alone(extrapolation.TUNED, name, tuned=True), sweep.guided(extrapolation.EXTRAPOLATED, name, picked)]
    temperature = config.rollout.temperature if config.eval.temperature is None else config.eval.temperature
    if picked.gamma:
        arms.append(sweep.guided(extrapolation.REPLACED, name, picked.model_copy(update={"gamma": 0.0})))
    if picked.gamma and temperature:
        cooled = replace(sweep, setup=_with_eval(sweep.setup, temperature=temperature / (1 + picked.gamma)))
        arms.append(cooled.alone(extrapolation.COOLED, name, tuned=True))
    return arms


def _with_eval(setup: Setup, **changes: Any) -> Setup:
    return replace(setup, config=with_eval(setup.config, **changes))
