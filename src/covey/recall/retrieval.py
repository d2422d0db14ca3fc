"""Finding the rules behind each action with a sentence embedder, and with no labels to learn from.

A rule is likely to apply if it matches the request, if it matches the action, and above all if similar requests
elsewhere were settled by it. So the points are read together, and labels improve with their number. The constants were
chosen on two generated policies in `studies/recall`. Shapes are in N points, R rules and D dimensions.
"""

import functools
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from covey.recall.decision_points import MAX_LABEL_RULES, DecisionPoint
from covey.recall.rules import Rule
from covey.recall.rules.rule import content_words, word_stems
from covey.types import Message

Array = NDArray[np.floating]
Embed = Callable[[Sequence[str]], Array]
"""Maps texts to unit vectors, [texts, D]."""
Passage = Mapping[str, float]
"""Sentences, each with its weight."""

VOTE_WEIGHTS = (2.3, 3.3, 4.2, 3.4)
"""How much each of the four `matches` counts in a point's vote."""
WEIGHTS, BIAS = (1.5, 0.3, 0.9, 1.0, 16.1), -5.7
"""A logistic regression on the four matches, and on a rule's share of the votes of similar requests."""
THRESHOLDS = (-1.75, -0.09)
"""The log-odds above which the likeliest rule is cited, and those above which any other is."""

_REQUEST_TURNS, _TURN_DECAY = 4, 0.6
_RULE_RIDGE, _REQUEST_RIDGE = 1.0, 5.0
_PRIOR_POINTS = 1  # shrinks a mean, so that a lone point is not all mean

_SENTENCE_END = re.compile(r"\n|(?<=[.!?])\s|(?<=[\u3002\uff01\uff1f])")
_ASCII_WORD = re.compile(r"[A-Za-z0-9_]+")
_MARKUP = re.compile(r'[_"{}\[\]*]+')

_WORD = re.compile(r"[a-z\u00df-\u024f]+|[^\W\d_]")  # in other scripts each letter counts, as some have no spaces
_ENGLISH_WORD = re.compile(  # common in English, and rare in other languages
    r"the|and|or|if|not|it|you|your|my|this|that|with|within|without|from|when|what|how|only|are|can|cannot|must|"
    r"should|would|have|need|please|after|before|any|out|up"
)
_MIN_ENGLISH_SHARE, _MIN_WORDS = 0.03, 50  # of those words; English prose has about 0.2


def rule_log_odds(points: Sequence[DecisionPoint], rules: Sequence[Rule], embed: Embed) -> Array:
    """Return the log-odds that each rule is behind each point's action, [N, R]."""
    return features(*matches(points, rules, embed)) @ np.array(WEIGHTS, np.float32) + BIAS


def cited_rules(log_odds: Array, thresholds: tuple[float, float] = THRESHOLDS) -> list[int]:
    """Return the indices of the rules that one point cites, in the policy's order, given their log-odds, [R]."""
    (best, *others), (first, further) = likeliest_rules(log_odds, MAX_LABEL_RULES), thresholds
    return sorted([best, *(index for index in others if log_odds[index] > further)]) if log_odds[best] > first else []


def may_be_english(texts: Iterable[str]) -> bool:
    """Return False if the texts together are clearly in another language. A few words are too little to tell."""
    words = [word for text in set(texts) for word in _WORD.findall(text.lower())]
    return len(words) < _MIN_WORDS or fmean(bool(_ENGLISH_WORD.fullmatch(word)) for word in words) >= _MIN_ENGLISH_SHARE


def likeliest_rules(log_odds: Array, count: int) -> list[int]:
    return [int(index) for index in np.argsort(-log_odds, kind="stable")[:count]]


def matches(points: Sequence[DecisionPoint], rules: Sequence[Rule], embed: Embed) -> tuple[Array, Array]:
    """Match each request and each action with each rule, as a whole and by its closest word, [N, R, 4]. Also return the
    requests' vectors, [N, D]."""
    asked, done = _requests(points), [_action(point.action) for point in points]
    words = [list(content_words(rule.text)) or [rule.text] for rule in rules]
    texts = list(dict.fromkeys(chain((rule.text for rule in rules), *words, *asked, *done)))
    vectors = dict(zip(texts, embed(texts), strict=True))
    policy = np.stack([vectors[rule.text] for rule in rules])
    # Unlike cosines, the coefficients of a ridge regression give little credit for what many rules have in common.
    to_coefficients = _ridge(policy @ policy.T, policy, _RULE_RIDGE).T
    to_words = [np.stack([vectors[word] for word in each], axis=1) for each in words]
    requests, found = _pooled(asked, vectors), []
    for side in map(_centred, (requests, _pooled(done, vectors))):
        found += [side @ to_coefficients, _centred(np.stack([(side @ each).max(1) for each in to_words], axis=1))]
    # In each, 1 is a typical point's best match, whatever the embedder and the number of rules.
    return np.stack([each / max(each.max(1).mean(), 1e-6) for each in found], axis=-1), requests


def features(matched: Array, requests: Array, vote_weights: Sequence[float] = VOTE_WEIGHTS) -> Array:
    """Append to the matches each rule's share of the votes of similar requests, [N, R, 5].

    Each point votes for the rules that match it, and a ridge regression predicts the votes from the request alone. An
    action shows only the rule that decided it. When that is an exception, other answers to such a request reveal the
    general rule. They also outvote a rule that matched by chance.
    """
    votes = _softmax(matched @ np.array(vote_weights, matched.dtype))
    inputs, mean = requests - requests.mean(0), votes.mean(0)
    shares = mean + inputs @ _ridge(inputs.T @ inputs, inputs.T @ (votes - mean), _REQUEST_RIDGE)
    return np.dstack([matched, shares])


def _centred(rows: Array) -> Array:
    """Remove what all points have in common, which would favour the same few rules everywhere."""
    return rows - rows.sum(0) / (len(rows) + _PRIOR_POINTS)


def _ridge(gram: Array, targets: Array, penalty: float) -> Array:
    return np.linalg.solve(gram + penalty * np.eye(len(gram), dtype=gram.dtype), targets)


def _softmax(scores: Array) -> Array:
    odds = np.exp(scores - scores.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


def _pooled(passages: Sequence[Passage], vectors: Mapping[str, Array]) -> Array:
    """Return each passage's unit vector, [N, D], or zeros for one without words."""
    zero = np.zeros_like(next(iter(vectors.values())))
    sums = np.stack([sum((weight * vectors[text] for text, weight in each.items()), zero) for each in passages])
    return sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(min=1e-9)


def _requests(points: Sequence[DecisionPoint]) -> list[Passage]:
    """Return what the user last said before each point. A sentence weighs less if it is older, or if its words are in
    many requests, as those of a greeting or a form are."""
    stems = functools.cache(lambda text: frozenset(word_stems(text)))
    recent: list[dict[str, float]] = []
    for point in points:
        turns = [message["content"] for message in point.prompt if message["role"] == "user"][-_REQUEST_TURNS:]
        aged = zip(reversed(range(len(turns))), turns, strict=True)
        recent.append({text: _TURN_DECAY**age for age, turn in aged for text in _sentences(turn)})
    counts = Counter(stem for passage in recent for stem in frozenset().union(*map(stems, passage)))

    @functools.cache
    def rarity(text: str) -> float:
        return fmean([math.log((1 + len(points)) / counts[stem]) for stem in stems(text)] or [0]) ** 2

    return [{text: weight * rarity(text) for text, weight in passage.items()} for passage in recent]


def _action(message: Message) -> Passage:
    """Return what the assistant said, its calls' names, and any prose among their arguments."""
    texts = [message.get("content") or ""]
    for call in message.get("tool_calls", ()):
        values = json.loads(call["function"]["arguments"]).values()
        texts += [call["function"]["name"], *(value for value in values if isinstance(value, str) and " " in value)]
    return dict.fromkeys(_sentences("\n".join(texts)), 1.0)


def _sentences(text: str) -> list[str]:
    """Split text into plain sentences. Numbers and ids are left out, since an embedder cannot compare them, and they
    would pass for rare words."""
    text = _ASCII_WORD.sub(lambda word: "" if any(map(str.isdigit, word[0])) else word[0], text)
    sentences = (" ".join(_MARKUP.sub(" ", part).split()) for part in _SENTENCE_END.split(text))
    return [sentence for sentence in sentences if any(map(str.isalpha, sentence))]
