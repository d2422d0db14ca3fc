"""The evaluations of `covey recall train`. Each is kept, so that a resumed run does not repeat it."""

import hashlib
import json
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from covey.config import Config, as_table
from covey.display.progress import Progress
from covey.model.memory import reusing_memory
from covey.recall.figures import Figures, figures_of
from covey.redaction import redact_settings
from covey.rewards.recall import Citing
from covey.rollout.collector import sampling_for
from covey.rollout.seeds import derive_seeds
from covey.run import files
from covey.types import Group
from covey.workflows.assessment import sample_for_evaluation
from covey.workflows.setup import set_up

TIMED_REQUESTS = 5


def examined(config: Config, checker: Citing, path: Path, progress: Progress) -> Figures:
    """The figures go to `path`, and the responses beside it."""
    basis = _basis(config, checker)
    try:
        if (kept := json.loads(path.read_text()))["basis"] == basis:
            return dict(kept)
    except (OSError, ValueError, KeyError, TypeError):
        pass
    progress.say(f"Evaluating {path.stem} on the test split.")
    groups, seconds = _sample(config, progress)
    figures = figures_of(groups, checker) | {"latency": median(seconds), "basis": basis}
    responses = (
        {"problem_id": group.problem.id, "response": episode.turns[0].text, "correct": outcome}
        for group in groups
        for episode, outcome in zip(group.episodes, group.outcomes, strict=True)
    )
    path.parent.mkdir(exist_ok=True)
    files.write_text(path.with_suffix(".responses.jsonl"), "".join(files.to_json(line) + "\n" for line in responses))
    files.write_text(path, files.to_json(figures) + "\n")
    return figures


def _sample(config: Config, progress: Progress) -> tuple[Sequence[Group], list[float]]:
    """The whole test set in batches, and then the seconds that a few of its requests take alone."""
    with set_up(config, training=False, progress=progress) as setup, reusing_memory():
        _, sampler = setup.load(trained=False)
        problems = list(setup.data.tests["test"])
        groups = sample_for_evaluation(setup, sampler, problems)
        sampling, seconds = sampling_for(config.rollout, setup.source.stop_ids, config.eval), []
        for problem in problems[:TIMED_REQUESTS]:
            seeds = derive_seeds(1, config.seed, "eval", problem.id)
            started = time.perf_counter()
            graded = sampler.sample([problem], [seeds], sampling)
            seconds.append(time.perf_counter() - started - graded.grading_seconds)
    return groups, seconds


def _basis(config: Config, checker: Citing) -> str:
    """A digest of what the figures depend on: contents and settings, and not where the data is kept."""
    table, model = redact_settings(as_table(config)), Path(config.model.name)
    rows = Path(table["task"].pop("test")).read_text(encoding="utf-8")
    weights = [(file.name, file.stat().st_mtime_ns) for file in sorted(model.glob("*.safetensors"))]
    sampling = repr(sampling_for(config.rollout, frozenset(), config.eval))
    settings = [table[key] for key in ("seed", "model", "task", "rewards")]
    limits = [config.eval.samples, config.rollout.max_prompt_tokens, checker.min_overlap]
    rules = Path(checker.rulebook or "").read_text(encoding="utf-8")
    return hashlib.sha256(json.dumps([rows, rules, weights, sampling, settings, limits]).encode()).hexdigest()[:16]
