"""The browser of groups: a prompt, and its responses side by side."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from covey.images.thumbnails import MOST_SHOWN
from covey.report import gallery
from covey.report.blocks import Block, Note, Section, Widget
from covey.report.charts import is_number
from covey.report.episodes import GroupReader, LoggedGroup
from covey.report.logs import Line, RunLog
from covey.report.transcripts import clip, is_played, messages, numbers_in, replay
from covey.run import images
from covey.run.estimates import mean

# The first two are shared between the runs of a page.
MOST_READ = 64 * 2**20  # bytes
MOST_EMBEDDED = 2_000_000  # characters
MOST_REPLAYED = 250_000  # characters of one group's turns and observations
MOST_RESPONSES = 128  # of one group
_RECENT = 20  # steps
_DECIMALS = 5  # normalising in float32 leaves advantages such as 7e-7 where 0 is meant


def groups_section(logs: Sequence[RunLog]) -> Section:
    logs = [log for log in logs if not log.supervised]
    runs, notes = [], []
    for log in logs:
        size = log.config.get("rollout", {}).get("group_size", 1)
        reader = GroupReader(log.run.path / "episodes.jsonl", size, MOST_READ // len(logs))
        shown = gallery.Gallery(gallery.MOST_EMBEDDED // len(logs))
        if groups := _take(reader, log, MOST_EMBEDDED // len(logs), shown):
            runs.append({"name": log.name, "groups": groups, "images": shown.sources})
        notes.append(Note(log.about(_coverage(len(groups), reader.total))))
    blocks: list[Block] = [Widget("groups", runs)] if runs else []
    return Section("Responses", [*blocks, *notes])


def _take(reader: GroupReader, log: RunLog, room: int, shown: gallery.Gallery) -> list[dict[str, Any]]:
    taken = {}
    for offset, episodes in reader.groups():
        taken[offset] = _group(episodes, log) | _images(episodes[0], log, shown)
        room -= len(json.dumps(taken[offset], ensure_ascii=False))
        if room <= 0 or shown.is_full:
            break
    return [taken[offset] for offset in sorted(taken)]


def _images(episode: Line, log: RunLog, shown: gallery.Gallery) -> dict[str, Any]:
    names = [str(name) for name in episode.get("images") or ()]
    places = [shown.place_of(name, partial(images.load_image, log.run.path, name)) for name in names[:MOST_SHOWN]]
    return {"images": {"places": places, "count": len(names)}} if names else {}


def _coverage(shown: int, total: int | None) -> str:
    if total == 0:
        return "No group has been logged: none has been trained on, or log.episodes is less than a group."
    if shown == total:
        return f"Every logged group is here ({shown:,})."
    of = "the" if total is None else f"the {total:,}"
    return f"{shown:,} of {of} logged groups are here, spread over the run. The rest are in episodes.jsonl."


def _group(episodes: LoggedGroup, log: RunLog) -> dict[str, Any]:
    first, shown = episodes[0], episodes[:MOST_RESPONSES]
    # An outcome of 1 is "right" only where the reward is right or wrong, and then steps have an accuracy.
    accuracies = (line.get("accuracy") for line in reversed(log.metrics[-_RECENT:]))
    marked = any(map(is_number, accuracies)) and all(episode.get("outcome") in (0, 1, None) for episode in episodes)
    graded = [episode["rewards"] for episode in episodes if any(map(is_number, (episode["rewards"] or {}).values()))]
    return {
        "step": first["step"],
        "problem": clip(str(first["problem_id"]), 200),
        "prompt": messages(first.get("prompt")),
        "answer": None if first.get("answer") is None else clip(str(first["answer"]), 1000),
        "responses": [_response(episode, marked, MOST_REPLAYED // len(shown)) for episode in shown],
        "size": len(episodes),
        "varied": any(rewards != graded[0] for rewards in graded),
    }


def _response(episode: Line, marked: bool, room: int) -> dict[str, Any]:
    turns, advantage = episode["turns"], episode["advantage"]
    values = numbers_in(advantage)
    advantage_mean = mean(values)
    origin = [("origin", episode["origin"])] if "origin" in episode else []
    return {
        **(replay(episode, room) if is_played(episode) else {"turns": [clip(turn["text"]) for turn in turns]}),
        "tokens": sum(turn["tokens"] for turn in turns),
        "truncated": any(turn.get("truncated") for turn in turns),
        "right": episode.get("outcome") if marked else None,
        "rewards": list((episode["rewards"] or {}).items()),
        "advantage": None if advantage_mean is None else round(advantage_mean, _DECIMALS),
        "range": [min(values), max(values)] if isinstance(advantage, list) and values else None,
        "gate": episode.get("gate"),
        "notes": [clip(f"{name}: {note}", 500) for name, note in (*origin, *episode.get("notes", {}).items())],
    }
