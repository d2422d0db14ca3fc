"""Measure retrieved labels against the true rules, beside word overlap. No labeller is shown a true rule.

    python studies/recall/labels.py fit                  # the constants of covey.recall.retrieval
    python studies/recall/labels.py report [TEACHER...]  # every policy, with those constants

Weights and thresholds are fitted on the hotel and on `support`'s training split, and never on the bank.
"""

import itertools
import math
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import bank
import hotel
import numpy as np
from scipy import optimize, special

from covey.model.embedder import Embedder
from covey.recall import retrieval, support
from covey.recall.choosing import weigh_shortlists
from covey.recall.config import DEFAULT_RETRIEVER, TeacherConfig
from covey.recall.conversations import openai_message
from covey.recall.decision_points import DecisionPoint
from covey.recall.labelling import format_message
from covey.recall.rules import Rule
from covey.recall.rules.rule import word_stems
from covey.recall.teacher import Teacher
from covey.types import Row

POINTS, TEACHER_POINTS = 600, 60
CACHE = Path("runs/studies/recall/teacher-cache.sqlite")

Thresholds = tuple[float, float]


@dataclass(frozen=True)
class Case:
    rules: Sequence[Rule]
    points: Sequence[DecisionPoint]
    truth: np.ndarray
    """Whether each rule applies to each point, [points, rules]."""

    @classmethod
    def of(cls, rulebook: dict[str, str], rows: Sequence[Row]) -> "Case":
        points = [
            DecisionPoint(
                conversation=row.get("conversation", str(index)),
                prompt=[openai_message(message, 0) for message in row["prompt"]],
                action=openai_message(row["action"], 0),
                where="",
                tools=None,
                size=0,
                label=None,
                split=None,
            )
            for index, row in enumerate(rows)
        ]
        truth = np.array([[id in row["rules"] for id in rulebook] for row in rows])
        return cls([Rule(*each) for each in rulebook.items()], points, truth)

    def part(self, start: int, stop: int) -> "Case":
        return Case(self.rules, self.points[start:stop], self.truth[start:stop])


def overlap(case: Case) -> np.ndarray:
    """The TF-IDF cosine of each rule with the conversation and its action, divided by the mean best match."""
    spoken = ([m for m in (*point.prompt, point.action) if m["role"] != "system"] for point in case.points)
    texts = [" ".join(map(format_message, messages)) for messages in spoken] + [rule.text for rule in case.rules]
    bags = [set(word_stems(text)) for text in texts]
    counts = Counter(itertools.chain(*bags))
    vectors = np.array([[math.log(len(bags) / n) * (stem in bag) for stem, n in counts.items()] for bag in bags])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    cosines = vectors[: len(case.points)] @ vectors[len(case.points) :].T
    return cosines / cosines.max(1).mean()


def counts(scores: np.ndarray, thresholds: Thresholds, case: Case) -> np.ndarray:
    """Return each point's number of right, cited and true rules, [points, 3]."""
    cited = [retrieval.cited_rules(row, thresholds) for row in scores]
    return np.array([(true[ids].sum(), len(ids), true.sum()) for ids, true in zip(cited, case.truth, strict=True)])


def measures(totals: np.ndarray) -> np.ndarray:
    right, cited, true = totals.T
    return np.array([right / cited, right / true, 2 * right / (cited + true)])


def best_thresholds(scores: Sequence[np.ndarray], cases: Sequence[Case]) -> Thresholds:
    """Maximise the mean F1. Every method gets the same search: 8 × 12 quantiles of its best and second-best scores."""
    ranked = np.concatenate([np.sort(each)[:, -2:] for each in scores]).astype(float)
    best, second = (
        np.quantile(ranked[:, 1], np.linspace(0, 0.21, 8)),
        np.quantile(ranked[:, 0], np.linspace(0.45, 1, 12)),
    )

    def total_f1(pair: Thresholds) -> float:
        return sum(measures(counts(each, pair, case).sum(0))[2] for each, case in zip(scores, cases, strict=True))

    return max(itertools.product(best.round(2).tolist(), second.round(2).tolist()), key=total_f1)


def print_row(name: str, scores: np.ndarray, thresholds: Thresholds, case: Case) -> None:
    """Print precision, recall and F1 over all citations, with 95% intervals from a bootstrap of conversations."""
    _, owners = np.unique([point.conversation for point in case.points], return_inverse=True)
    totals = np.zeros((owners.max() + 1, 3))
    np.add.at(totals, owners, counts(scores, thresholds, case))
    draws = np.random.default_rng(0).integers(len(totals), size=(2000, len(totals)))
    lows, highs = np.quantile(measures(totals[draws].sum(1)), (0.025, 0.975), axis=1)
    cells = (f"{x:.2f} ({a:.2f} to {b:.2f})" for x, a, b in zip(measures(totals.sum(0)), lows, highs, strict=True))
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def fit(cases: Sequence[Case], embed: retrieval.Embed) -> None:
    matched = [[each.astype(float) for each in retrieval.matches(case.points, case.rules, embed)] for case in cases]

    def log_odds(constants: np.ndarray) -> list[np.ndarray]:
        return [retrieval.features(*each, constants[:4]) @ constants[4:9] + constants[9] for each in matched]

    def loss(constants: np.ndarray) -> float:
        pairs = zip(log_odds(constants), cases, strict=True)
        return -sum(special.log_expit(np.where(case.truth, odds, -odds)).mean() for odds, case in pairs)

    found = optimize.minimize(loss, [3, 3, 3, 3, 1, 1, 1, 1, 15, -5], options={"gtol": 1e-4}).x.round(1)
    print(f"VOTE_WEIGHTS = {tuple(found[:4].tolist())}\nWEIGHTS, BIAS = {tuple(found[4:9].tolist())}, {found[9]}")
    print(f"THRESHOLDS = {best_thresholds(log_odds(found), cases)}")


def report(name: str, case: Case, for_overlap: Thresholds, embed: retrieval.Embed) -> None:
    print(f"\n| {name} | precision | recall | F1 |\n| --- | --- | --- | --- |")
    print_row("word overlap", overlap(case), for_overlap, case)
    for size in (len(case.points), 100, 20):
        parts = (case.part(start, start + size) for start in range(0, len(case.points), size))
        log_odds = np.concatenate([retrieval.rule_log_odds(part.points, part.rules, embed) for part in parts])
        print_row(f"retriever, given {size} at a time", log_odds, retrieval.THRESHOLDS, case)


def report_teachers(models: Sequence[str], case: Case, embed: retrieval.Embed) -> None:
    log_odds = retrieval.rule_log_odds(case.points, case.rules, embed)[:TEACHER_POINTS]
    case = case.part(0, TEACHER_POINTS)
    print_row(f"retriever, on the first {TEACHER_POINTS}", log_odds, retrieval.THRESHOLDS, case)
    CACHE.parent.mkdir(parents=True, exist_ok=True)
    for model in models:
        teacher = Teacher(TeacherConfig(model=model), CACHE, print, lambda done, total: None)
        weighed = weigh_shortlists(case.points, case.rules, log_odds, teacher, print)
        print_row(f"with {model}", weighed, retrieval.THRESHOLDS, case)


def remembering(embedder: Embedder) -> retrieval.Embed:
    known: dict[str, np.ndarray] = {}

    def embed(texts: Sequence[str]) -> np.ndarray:
        new = [text for text in texts if text not in known]
        known.update(zip(new, embedder(new), strict=True))
        return np.stack([known[text] for text in texts])

    return embed


if __name__ == "__main__":
    embed = remembering(Embedder(DEFAULT_RETRIEVER, "retriever"))
    shop = Case.of(support.RULES, support.decisions("train")[:POINTS])
    fitted = {"hotel": Case.of(hotel.RULES, hotel.decisions(POINTS)), "support, training split": shop}
    if sys.argv[1] == "fit":
        fit(list(fitted.values()), embed)
    else:
        unseen = {
            "support, other wordings": Case.of(
                support.RULES, support.decisions("validation") + support.decisions("test")
            ),
            "bank": Case.of(bank.RULES, bank.decisions(POINTS)),
        }
        for_overlap = best_thresholds(list(map(overlap, fitted.values())), list(fitted.values()))
        for name, case in (fitted | unseen).items():
            report(name, case, for_overlap, embed)
        report_teachers(sys.argv[2:], unseen["bank"], embed)
