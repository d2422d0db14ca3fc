"""Asking a teacher for labels, and sending each back until it passes or its chances are spent."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from covey.recall.preparation.cache import CachedTeacher
from covey.recall.preparation.checks import LabelChecker, LabelFault, answer_of, objection
from covey.recall.preparation.points import DecisionPoint, Label
from covey.recall.preparation.questions import LabelPrompts, sent_back
from covey.recall.preparation.teacher import Chat, Reply
from covey.recall.teacher_config import TeacherConfig
from covey.rulebook import Rule

_REFUSED = "the request was refused"


@dataclass(kw_only=True)
class Attempt:
    point: DecisionPoint
    """It has a label once one has passed."""
    chat: Chat
    answer: str = ""
    faults: list[LabelFault] = field(default_factory=list)


def label_points(
    points: Sequence[DecisionPoint], rules: Sequence[Rule], teacher: CachedTeacher, config: TeacherConfig
) -> list[Attempt]:
    questions, checker = LabelPrompts(rules), LabelChecker(rules, config.model)
    attempts = pending = [Attempt(point=point, chat=questions.label(point)) for point in points]
    for _ in range(1 + config.refinements):
        replies = teacher.replies([attempt.chat for attempt in pending])
        results = [_refusal(r) or checker.read(r, attempt.point) for attempt, r in zip(pending, replies, strict=True)]
        if config.review:
            passed = {index: result for index, result in enumerate(results) if isinstance(result, Label)}
            reviews = teacher.replies(
                [questions.review(pending[index].point, label) for index, label in passed.items()]
            )
            for index, review in zip(passed, reviews, strict=True):
                results[index] = _refusal(review) or objection(review) or results[index]
        for attempt, reply, result in zip(pending, replies, results, strict=True):
            attempt.answer = answer_of(reply)
            if isinstance(result, Label):
                attempt.point = replace(attempt.point, label=result)
            else:
                attempt.faults.append(result)
                attempt.chat = sent_back(attempt.chat, attempt.answer, result.detail)
        pending = [attempt for attempt in pending if not attempt.point.label and attempt.faults[-1].kind != _REFUSED]
    return attempts


def _refusal(reply: Reply) -> LabelFault | None:
    return None if reply.refusal is None else LabelFault(_REFUSED, reply.refusal)
