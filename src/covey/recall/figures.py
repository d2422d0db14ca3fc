"""The figures of the evaluation table, from a model's responses.

The requests of one conversation are not independent evidence, so every interval takes the conversation as its unit.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from statistics import mean as exact_mean
from typing import Any

from covey.rewards.call_syntax import read_calls
from covey.rewards.citations import Cited
from covey.rewards.recall import Citing, relevant_rules
from covey.run.estimates import mean, proportion_difference_interval, proportion_interval
from covey.tasks.prompts import text_of
from covey.types import Group

RecallMetrics = dict[str, Any]
Conversations = Mapping[str, str]
"""The conversation of each request, by its line in the test split. A request that is not listed stands alone."""
REPLY = "a reply"


def recall_metrics(groups: Sequence[Group], checker: Citing, conversations: Conversations) -> RecallMetrics:
    """Each share is a mean over requests. Precision is of responses that cite, and recall of requests that need to."""
    samples = len(groups[0].episodes)
    cited = [[checker.cited(group.problem, e.turns[0].text) for e in group.episodes] for group in groups]
    relevant = [relevant_rules(group.problem) or frozenset() for group in groups]
    turns = [episode.turns[0] for group in groups for episode in group.episodes]
    # By line, since the file's name depends on whether the policy is in the prompt.
    lines = [group.problem.id.rpartition(":")[2] for group in groups]
    scores = {line: mean(group.outcomes) for line, group in zip(lines, groups, strict=True)}

    def share(measure: Callable[[Cited, frozenset[str]], float | None]) -> RecallMetrics | None:
        requests = zip(lines, cited, relevant, strict=True)
        shares = {line: mean(measure(each, needed) for each in group) for line, group, needed in requests}
        return _estimate(shares, samples, conversations)

    return {
        "requests": len(groups),
        "samples": samples,
        "accuracy": _estimate(scores, samples, conversations),
        "precision": share(lambda said, needed: len(said.real & needed) / len(said) if said else None),
        "recall": share(lambda said, needed: len(said.real & needed) / len(needed) if needed else None),
        "invented": share(lambda said, needed: float(bool(said.invented))),
        "input_words": fmean(len(text_of(group.problem.prompt).split()) for group in groups),
        "output_words": fmean(len(turn.text.split()) for turn in turns),
        "input_tokens": fmean(len(turn.prompt_ids) for turn in turns),
        "output_tokens": fmean(len(turn.response_ids) for turn in turns),
        "truncated": fmean(turn.truncated for turn in turns),
        "scores": scores,
    }


def accuracy_change(before: RecallMetrics, after: RecallMetrics, conversations: Conversations) -> RecallMetrics | None:
    """Paired by request."""
    pairs = {line: (before["scores"].get(line), score) for line, score in after["scores"].items()}
    changes = {line: new - old for line, (old, new) in pairs.items() if old is not None and new is not None}
    if not changes:
        return None
    interval = proportion_difference_interval(_by_conversation(changes, conversations))
    return {"avg": fmean(changes.values()), "interval": interval}


def most_common_action(training: Iterable[str], test: Mapping[str, str], conversations: Conversations) -> RecallMetrics:
    """What always taking training's most common action would score, were its arguments or words always right.

    `test` holds the reference responses by line.
    """
    [(action, _)] = Counter(map(_kind_of_action, training)).most_common(1)
    scores = {line: float(_kind_of_action(reference) == action) for line, reference in test.items()}
    return {"action": action, "accuracy": _estimate(scores, 1, conversations)}


def _kind_of_action(reference: str) -> str:
    return " + ".join(sorted(call.name for call in read_calls(reference))) or REPLY


def _estimate(shares: Mapping[str, float | None], samples: int, conversations: Conversations) -> RecallMetrics | None:
    if not (known := {line: share for line, share in shares.items() if share is not None}):
        return None
    units = _by_conversation(known, conversations)
    return {"avg": fmean(known.values()), "interval": proportion_interval(units, samples * len(known) // len(units))}


def _by_conversation(values: Mapping[str, float], conversations: Conversations) -> list[float]:
    """One value per conversation. Their mean is that of `values`, and its standard error is the cluster-robust one."""
    clusters = defaultdict(list)
    for line, value in values.items():
        clusters[conversations.get(line, (line,))].append(value)
    centre, usual_size = exact_mean(values.values()), len(values) / len(clusters)
    return [centre + (exact_mean(own) - centre) * len(own) / usual_size for own in clusters.values()]
