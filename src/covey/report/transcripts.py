"""Prompts, responses and the turns of an episode, cut down to fit a page."""

import json
from typing import Any

from covey.redaction import redact_known
from covey.report.charts import is_number
from covey.report.logs import Line
from covey.run.estimates import mean

MOST_CHARACTERS = 6000  # of one message or response
MOST_TURNS = 100  # of one episode
_FEWEST_CHARACTERS = 200
_MOST_MESSAGES = 12
_NOTICE = 32  # characters that it takes to say that some are left out


def is_played(episode: Line) -> bool:
    return bool(episode.get("ending")) or len(episode["turns"]) != 1


def replay(episode: Line, room: int) -> dict[str, Any]:
    """The first and last turns of a long episode. Their replies and observations share `room` characters."""
    turns, places = episode["turns"], list(range(len(episode["turns"])))
    if len(places) > MOST_TURNS:
        del places[MOST_TURNS // 2 : -MOST_TURNS // 2]
    most = min(MOST_CHARACTERS, max(_FEWEST_CHARACTERS, room // (2 * len(places) + 1)))
    steps = [
        {
            "number": place + 1,
            "observation": _observation(turns[place].get("observation"), most),
            "rewards": list((turns[place].get("rewards") or {}).items()),
            "invalid": bool(turns[place].get("invalid")),
            "truncated": bool(turns[place].get("truncated")),
            "advantage": _mean_of_turn(episode["advantage"], place),
            "value": _mean_of_turn(episode.get("values"), place),
        }
        for place in places
    ]
    return {
        "turns": [clip(turns[place]["text"], most) for place in places],
        "replay": {
            "opening": _observation(episode.get("opening"), most),
            "steps": steps,
            "ending": episode.get("ending"),
        },
    }


def messages(given: Any, most: int = MOST_CHARACTERS) -> list[dict[str, str]]:
    if given is None:
        return []
    listed = [{"role": "prompt", "content": given}] if isinstance(given, str) else given
    if len(listed) > _MOST_MESSAGES:
        listed = [listed[0], {"role": "…", "content": f"{len(listed) - 11:,} messages left out"}, *listed[-10:]]
    return [{"role": clip(str(message.get("role")), 100), "text": clip(_text(message), most)} for message in listed]


def clip(text: str, most: int = MOST_CHARACTERS) -> str:
    """Keep both ends: the answer is at the last."""
    text = redact_known(text)  # first, since half of a secret would not be recognised
    if len(text) <= most + _NOTICE:
        return text
    return f"{text[: most // 2]}\n[… {len(text) - most:,} characters left out …]\n{text[-(most // 2) :]}"


def numbers_in(value: Any) -> list[float]:
    """Of a number, or of lists of them."""
    if isinstance(value, list):
        return [number for item in value for number in numbers_in(item)]
    return [value] if is_number(value) else []


def _observation(given: Any, most: int) -> list[dict[str, str]]:
    return messages(given, max(_FEWEST_CHARACTERS, most // min(len(given), _MOST_MESSAGES))) if given else []


def _mean_of_turn(by_turn: Any, place: int) -> float | None:
    return mean(numbers_in(by_turn[place : place + 1])) if isinstance(by_turn, list) else None


def _text(message: Line) -> str:
    content = message.get("content") or message.get("tool_calls") or ""
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
