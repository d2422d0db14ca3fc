"""Sweeps of two-model decoding: selective replacement, and extrapolation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covey.config.schema import Config
from covey.engine.config import Gate, GuideConfig
from covey.engine.protocol import Engine
from covey.reporting.terminal import estimate
from covey.run.files import to_json
from covey.run.reader import Run
from covey.token_diff import analysis as extrapolation
from covey.token_diff.analysis import Extrapolation, Line, Replacement, threshold
from covey.token_diff.records import ScoredText
from covey.token_diff.report import write_extrapolation, write_replacement
from covey.token_diff.scoring import TokenDecoder, score_texts, texts_of
from covey.training.evaluate import set_up_test
from covey.training.evaluator import Evaluator
from covey.training.model_loader import ModelLoader
from covey.training.trained_model import refuse_to_overwrite
from covey.utils.malloc import reusing_memory

if TYPE_CHECKING:
    from covey.model.pair import ModelPair

_ALWAYS = GuideConfig(gate="random", tau=1, gamma=0)
_CALIBRATION_PROBLEMS = 256


@dataclass(frozen=True)
class _Sweep:
    """Each evaluation is saved as it comes."""

    evaluator: Evaluator
    loader: ModelLoader
    pair: "ModelPair"
    log: Path

    def alone(self, arm: str, name: str, tuned: bool) -> Line:
        engine = self.loader.engine_for(self.pair.tuned if tuned else self.pair.base, self.pair.vocabulary)
        return self._measure(arm, name, engine, None)

    def guided(self, arm: str, name: str, guide: GuideConfig) -> Line:
        return self._measure(arm, name, self.loader.guided_engine(self.pair, guide), guide)

    def _measure(self, arm: str, name: str, engine: Engine, guide: GuideConfig | None) -> Line:
        evaluator = self.evaluator.with_settings(guide=guide)
        line: dict[str, Any] = {"arm": arm, **evaluator.evaluate_or_raise(evaluator.task.worker(engine), name)}
        engine.close()  # each arm has its own, with a cache and packed weights
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with open(self.log, "a", encoding="utf-8") as file:
            print(to_json(line), file=file)
        how = f" at τ = {guide.tau:.3g}, γ = {guide.gamma:g}, fired {line['fired']:.1%}" if guide else ""
        evaluator.progress.say(f"{name}, {arm}{how}: {estimate(line)}")
        return line


def sweep_replacement(
    config: Config, run: Run | None, out: Path, gates: Sequence[Gate], rates: Sequence[float]
) -> list[Replacement]:
    refuse_to_overwrite(out, "replace.jsonl", "replace.html")
    with set_up_test(config, run) as (evaluator, loader), reusing_memory():
        assert loader.base_info is not None
        sweep, results = _Sweep(evaluator, loader, loader.load_pair(), out / "replace.jsonl"), []
        for name, problems in evaluator.task.data.tests.items():
            evaluator.progress.say(f"{2 + len(gates) * len(rates)} evaluations of {len(problems)} problems on {name}.")
            tuned = sweep.guided("tuned", name, _ALWAYS)  # first, as its rewards say best how to judge them
            lines = [sweep.alone("base", name, tuned=False), tuned]
            samples = _base_samples(sweep, name)
            for gate, rate in product(gates, sorted(rates)):
                guide = GuideConfig(gate=gate, tau=threshold(gate, rate, samples), gamma=0)
                lines.append(sweep.guided(gate, name, guide))
            results.append(Replacement.of(lines))
        write_replacement(results, loader.base_info.name, loader.info.name, out / "replace.html")
        return results


def _base_samples(sweep: _Sweep, name: str) -> list[ScoredText]:
    """One a problem, to set thresholds by. Whether they are right plays no part."""
    evaluator, pair = sweep.evaluator.with_settings(samples=1), sweep.pair
    problems = list(evaluator.task.data.tests[name])[:_CALIBRATION_PROBLEMS]
    engine = sweep.loader.engine_for(pair.base, pair.vocabulary)
    groups = evaluator.sample(evaluator.task.worker(engine), problems)
    engine.close()
    speller = TokenDecoder(sweep.loader.info.tokenizer)
    texts = [text for group in groups for text in texts_of(group, "base", speller)]
    return [replace(scored, base_top=(), tuned_top=()) for scored in score_texts(pair, texts, speller)]


def sweep_extrapolation(
    config: Config, run: Run | None, out: Path, gammas: Sequence[float], taus: Sequence[float], grid_samples: int | None
) -> list[Extrapolation]:
    refuse_to_overwrite(out, "extrapolate.jsonl", "extrapolate.html")
    guides = [GuideConfig.read({"gamma": gamma, "tau": tau}) for gamma, tau in product(gammas, taus)]
    with (
        set_up_test(config, run, validate=True) as (tuning, _),
        set_up_test(config, run) as (evaluator, loader),
        reusing_memory(),
    ):
        assert loader.base_info is not None
        sweep = _Sweep(evaluator, loader, loader.load_pair(), out / "extrapolate.jsonl")
        evaluator.progress.say(f"{len(guides)} evaluations on the validation split, then 4 on each test set.")
        search = replace(sweep, evaluator=tuning.with_settings(samples=grid_samples or config.eval.samples))
        grid = [search.guided("search", "validation", guide) for guide in guides]
        picked = GuideConfig(**extrapolation.pick(grid)["guide"])
        results = [Extrapolation(grid=grid, arms=_test_arms(sweep, name, picked)) for name in evaluator.task.data.tests]
        write_extrapolation(results, loader.base_info.name, loader.info.name, out / "extrapolate.html")
        return results


def _test_arms(sweep: _Sweep, name: str, picked: GuideConfig) -> list[Line]:
    """Beside the tuned model, two controls: the gate without extrapolating, and the sharpening without the base."""
    rollout, settings = sweep.evaluator.task.rollout, sweep.evaluator.config
    arms = [sweep.alone(extrapolation.TUNED, name, tuned=True), sweep.guided(extrapolation.EXTRAPOLATED, name, picked)]
    temperature = rollout.temperature if settings.temperature is None else settings.temperature
    if picked.gamma:
        arms.append(sweep.guided(extrapolation.REPLACED, name, picked.model_copy(update={"gamma": 0.0})))
    if picked.gamma and temperature:
        cooled = replace(sweep, evaluator=sweep.evaluator.with_settings(temperature=temperature / (1 + picked.gamma)))
        arms.append(cooled.alone(extrapolation.COOLED, name, tuned=True))
    return arms
