"""Preparing a policy and conversations for `covey recall train`."""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from covey.display.progress import Progress
from covey.display.text import one_line
from covey.errors import InputError, RunError
from covey.recall.preparation.cache import CachedTeacher
from covey.recall.preparation.conversations import read_conversations
from covey.recall.preparation.decisions import DecisionExtractor
from covey.recall.preparation.folder import CACHE, DROPPED, RULES, SUMMARY, PreparedFolder
from covey.recall.preparation.labelling import Attempt, label_points
from covey.recall.preparation.points import DecisionPoint
from covey.recall.preparation.removal import PolicyRemover
from covey.recall.preparation.schemas import read_schemas
from covey.recall.preparation.splitting import check_shares, chosen_splits, split_points
from covey.recall.preparation.summary import Preparation
from covey.recall.preparation.teacher import Teacher
from covey.recall.preparation.user_labels import UserLabels
from covey.recall.teacher_config import TeacherConfig
from covey.rulebook import Rule, read_rules, rules_as_jsonl
from covey.run.files import to_json
from covey.textfile import MAX_BYTES, read_text

_SAY_EVERY = 10.0  # seconds
_MAX_DATA_BYTES = MAX_BYTES // 2  # with their labels, the files can then be read again


def prepare(
    policy: Path,
    conversations: Sequence[Path],
    out: Path,
    *,
    teacher: TeacherConfig | None = None,
    tools: str | Path | None = None,
    validation: float = 0.1,
    test: float = 0.1,
    shortest: int | None = None,
    drop_system: bool = False,
    progress: Progress | None = None,
) -> Preparation:
    """Write the rules and the labelled decision points of each split. Input is checked before a teacher is asked."""
    progress, policy = progress or Progress(), Path(policy).expanduser()
    check_shares(validation, test)
    rules = read_rules(policy)
    extractor = DecisionExtractor(
        remover=PolicyRemover(rules, read_text(str(policy))),
        tools=read_schemas(str(tools)) if tools else None,
        drop_system=drop_system,
    )
    points = _selected(_extracted(conversations, rules, extractor), extractor.skipped, teacher is not None, shortest)
    chosen = chosen_splits(points)
    _warn_of_input(extractor, progress)
    folder = PreparedFolder(Path(out).expanduser(), policy)
    with folder.claimed():
        unlabelled = [point for point in points if point.label is None]
        attempts, asked, reused = _ask(unlabelled, rules, teacher, folder.path / CACHE, progress)
        answered = (attempt.point for attempt in attempts)
        labelled = [point for point in (p if p.label else next(answered) for p in points) if point.label]
        labels = [point.label for point in labelled if point.label]
        dropped = [attempt for attempt in attempts if attempt.point.label is None]
        splits, borrowers = split_points(labelled, chosen, validation, test)
        result = Preparation(
            folder=str(out),
            rules=len(rules),
            rules_cited=len({rule for label in labels for rule in label.rules}),
            conversations=len({point.conversation for point in labelled}),
            decision_points={name: len(some) for name, some in splits.items()},
            split_conversations={name: len({point.conversation for point in some}) for name, some in splits.items()},
            labelled_by=dict(Counter(label.by for label in labels)),
            refined=sum(bool(attempt.faults and attempt.point.label) for attempt in attempts),
            dropped=dict(Counter(attempt.faults[-1].kind for attempt in dropped)),
            skipped=dict(extractor.skipped),
            requests=asked,
            cached_replies=reused,
        )
        if not labelled:
            folder.write({DROPPED: _jsonl(map(_dropped_row, dropped))})
            faults = "; ".join(f"{kind}: {count}" for kind, count in Counter(result.dropped).most_common())
            raise RunError(
                f"none of the teacher's labels passed ({faults}). Its answers are in {folder.path / DROPPED}"
            )
        files = {f"{name}.jsonl": _jsonl(point.row() for point in some) for name, some in splits.items()}
        files |= {RULES: rules_as_jsonl(rules), DROPPED: _jsonl(map(_dropped_row, dropped))}
        folder.write(files | {SUMMARY: to_json(asdict(result), indent=2) + "\n"})
    _warn_of_splits(splits, borrowers, progress)
    return result


def _extracted(files: Sequence[Path], rules: Sequence[Rule], extractor: DecisionExtractor) -> list[DecisionPoint]:
    if not files:
        raise InputError("name at least one file of conversations, after the policy")
    labels = UserLabels(rules)
    paths = {Path(file).expanduser().resolve(): Path(file) for file in files}.values()
    points = [p for path in paths for read in read_conversations(path, labels) for p in extractor.points(read)]
    if not points:
        skipped = "".join(f"; {count} skipped as {reason}" for reason, count in extractor.skipped.items())
        raise InputError(f"{', '.join(map(str, paths))}: no assistant's message to learn from{skipped}")
    return points


def _selected(
    points: list[DecisionPoint], skipped: Counter[str], has_teacher: bool, shortest: int | None
) -> list[DecisionPoint]:
    usable = [point for point in points if has_teacher or point.label]
    if not usable:
        raise InputError(
            f"{points[0].where}: has no `rules`, nor has any other message; label some, or name a teacher.model"
        )
    if shortest is not None and shortest < 1:
        raise InputError(f"shortest: should be at least 1, not {shortest}")
    kept = sorted(sorted(range(len(usable)), key=lambda index: usable[index].size)[:shortest])
    skipped += Counter({"unlabelled, with no teacher": len(points) - len(usable)})
    skipped += Counter({f"not among the {shortest} shortest": len(usable) - len(kept)})
    if (size := sum(usable[index].size for index in kept)) > _MAX_DATA_BYTES:
        raise InputError(
            f"the decision points would take {size:,} bytes, and the limit is {_MAX_DATA_BYTES:,}; "
            "give fewer conversations, or keep only the --shortest"
        )
    return [usable[index] for index in kept]


def _ask(
    points: Sequence[DecisionPoint],
    rules: Sequence[Rule],
    config: TeacherConfig | None,
    cache: Path,
    progress: Progress,
) -> tuple[list[Attempt], int, int]:
    """The attempts, the requests that they took, and the replies that came from the cache."""
    if config is None or not points:
        return [], 0, 0
    progress.say(f"Labelling {len(points):,} decision points with {config.model}.")
    teacher = CachedTeacher(_open_teacher(config, progress), cache, _reporter(progress))
    try:
        return label_points(points, rules, teacher, config), teacher.asked, teacher.reused
    except KeyboardInterrupt:
        raise KeyboardInterrupt("Interrupted. The replies so far are saved: run the command again to go on.") from None


def _open_teacher(config: TeacherConfig, progress: Progress) -> Teacher:
    from covey.recall.preparation.endpoint import Endpoint
    from covey.workflows.recall_local_teacher import LocalTeacher

    return Endpoint(config, progress.warn) if config.url else LocalTeacher(config)


def _reporter(progress: Progress) -> Callable[[int, int], None]:
    last_said = time.monotonic()

    def report(done: int, total: int) -> None:
        nonlocal last_said
        if time.monotonic() - last_said >= _SAY_EVERY:
            last_said = time.monotonic()
            progress.say(f"  {done:,} of this round's {total:,} replies")

    return report


def _warn_of_input(extractor: DecisionExtractor, progress: Progress) -> None:
    if kept := extractor.kept_instructions:
        progress.warn(
            f"{kept.total():,} system messages say more than the policy, and the rest stays in the prompts. If it is "
            f"policy too, use --drop-system. The longest: {one_line(max(kept, key=len))}"
        )
    if extractor.undeclared_tools:
        progress.warn(f"called, but not among the tools: {one_line(', '.join(sorted(extractor.undeclared_tools)))}")


def _warn_of_splits(
    splits: Mapping[str, Sequence[DecisionPoint]], borrowers: Sequence[str], progress: Progress
) -> None:
    for name in borrowers:
        progress.warn(f"no conversation fell to {name}, so one was moved there; it may move back as more are added")
    trained = {hash(json.dumps(point.prompt)) for point in splits["train"]}
    if seen := sum(hash(json.dumps(point.prompt)) in trained for point in (*splits["validation"], *splits["test"])):
        progress.warn(f"{seen:,} held-out decision points have a prompt that also opens a conversation in train")


def _dropped_row(attempt: Attempt) -> dict[str, Any]:
    point, faults = attempt.point, [fault.detail for fault in attempt.faults]
    return {"conversation": point.conversation, "where": point.where, "faults": faults, "answer": attempt.answer}


def _jsonl(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(to_json(row) + "\n" for row in rows)
