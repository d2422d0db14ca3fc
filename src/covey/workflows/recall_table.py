"""The evaluations of `covey recall train`. Each is kept, so that a resumed run does not repeat it."""

import hashlib
import json
import math
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median

from covey.config import Config, as_table
from covey.display.progress import Progress
from covey.model.memory import reusing_memory
from covey.recall.figures import Conversations, RecallMetrics, recall_metrics
from covey.redaction import redact_settings
from covey.rewards.recall import Citing
from covey.rollout.collector import sampling_for
from covey.rollout.seeds import derive_seeds
from covey.run import files
from covey.types import Group
from covey.workflows.assessment import sample_for_evaluation
from covey.workflows.setup import set_up

TIMED_REQUESTS = 5
_TOKEN_LIMITS = (1024, 4096, 16384)
_FEW_TRUNCATED = 0.05  # of responses


def evaluate_stage(
    config: Config,
    checker: Citing,
    conversations: Conversations,
    path: Path,
    progress: Progress,
    find_limit: bool = False,
) -> RecallMetrics:
    """Evaluate a model, and write the figures to `path` and the responses beside it.

    With `find_limit`, the token limit is raised until the model's responses fit.
    """
    least = 2 * config.rollout.max_new_tokens
    limits = sorted({max(limit, least) for limit in _TOKEN_LIMITS}) if find_limit else []
    configs = [_with_limit(config, limit) for limit in limits] or [config]
    basis = _basis(configs[-1], checker, conversations)
    try:
        if (kept := json.loads(path.read_text()))["basis"] == basis:
            return dict(kept)
    except (OSError, ValueError, KeyError, TypeError):
        pass
    progress.say(f"Evaluating {path.stem} on the test split.")
    groups, seconds = _sample_with_room(configs, progress)
    figures = recall_metrics(groups, checker, conversations) | {"latency": median(seconds), "basis": basis}
    responses = (
        {"problem_id": group.problem.id, "response": episode.turns[0].text, "correct": outcome}
        for group in groups
        for episode, outcome in zip(group.episodes, group.outcomes, strict=True)
    )
    path.parent.mkdir(exist_ok=True)
    files.write_text(path.with_suffix(".responses.jsonl"), "".join(files.to_json(line) + "\n" for line in responses))
    files.write_text(path, files.to_json(figures) + "\n")
    return figures


def _with_limit(config: Config, tokens: int) -> Config:
    return config.model_copy(update={"eval": config.eval.model_copy(update={"max_new_tokens": tokens})})


def _sample_with_room(configs: Sequence[Config], progress: Progress) -> tuple[Sequence[Group], list[float]]:
    """Sample with each token limit in turn, until few responses reach it or raising it has not helped."""
    earlier = math.inf
    for config in configs[:-1]:
        groups, seconds = _sample(config, progress)
        limit = config.eval.max_new_tokens
        turns = [episode.turns[0] for group in groups for episode in group.episodes]
        # A response that is truncated below the limit has filled the model's context, and more room would not help.
        share = fmean(turn.truncated and len(turn.response_ids) == limit for turn in turns)
        if share <= _FEW_TRUNCATED or share >= earlier:
            return groups, seconds
        progress.say(f"{share:.0%} of responses were cut off at {limit:,} tokens. Sampling again with a higher limit.")
        earlier = share
    return _sample(configs[-1], progress)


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


def _basis(config: Config, checker: Citing, conversations: Conversations) -> str:
    """A digest of what the figures depend on: contents and settings, and not where the data is kept."""
    table, model = redact_settings(as_table(config)), Path(config.model.name)
    rows = Path(table["task"].pop("test")).read_text(encoding="utf-8")
    weights = [(file.name, file.stat().st_mtime_ns) for file in sorted(model.glob("*.safetensors"))]
    sampling = repr(sampling_for(config.rollout, frozenset(), config.eval))
    settings = [table[key] for key in ("seed", "model", "task", "rewards")]
    limits = [config.eval.samples, config.rollout.max_prompt_tokens, checker.min_overlap]
    rules = Path(checker.rulebook or "").read_text(encoding="utf-8")
    parts = [rows, conversations, rules, weights, sampling, settings, limits]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]
