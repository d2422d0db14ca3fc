"""Writing a step's groups to `episodes.jsonl`, one line per episode."""

from collections.abc import Iterator, Sequence
from typing import Any

from covey.data.images import MAX_LOGGED_IMAGES
from covey.data.images.parts import MARK, words_in
from covey.learner.learner import StepResult
from covey.run.logs import image_name, pack
from covey.run.writer import RunWriter
from covey.types import CallContext, Episode, Group, Message, Turn

_MAX_ANSWER_CHARACTERS = 1000  # a code task's answer is its whole test suite


def log_episodes(writer: RunWriter, step: int, groups: Sequence[Group], result: StepResult, max_lines: int) -> None:
    """Log as many whole groups as fit in `max_lines`. Images are saved first, since a report may be reading the log."""
    logged = [group for count, group in enumerate(groups, 1) if count * len(group.episodes) <= max_lines]
    writer.keep_images(image for group in logged for image in group.problem.images[:MAX_LOGGED_IMAGES])
    writer.append("episodes", _lines(step, logged, result))


def _lines(step: int, groups: Sequence[Group], result: StepResult) -> Iterator[dict[str, Any]]:
    for number, group in enumerate(groups):
        problem, advantages = group.problem, result.advantages[number]
        for k, (episode, advantage, outcome) in enumerate(zip(group.episodes, advantages, group.outcomes, strict=True)):
            yield {
                "step": step,
                "group": number,
                "problem_id": problem.id,
                "source": problem.source,
                "prompt": problem.prompt if isinstance(problem.prompt, str) else _plain_messages(problem.prompt),
                **({"images": list(map(image_name, problem.images))} if problem.images else {}),
                "answer": None if problem.answer is None else str(problem.answer)[:_MAX_ANSWER_CHARACTERS],
                "turns": pack([_turn_record(turn, has_env=episode.ending is not None) for turn in episode.turns]),
                "rewards": dict(episode.rewards),
                "outcome": outcome,
                "advantage": advantage,
                **({} if result.values is None else {"values": result.values[number][k]}),
                **({} if result.gates is None else {"gate": result.gates[number]}),
                **_optional_fields(episode),
            }


def _turn_record(turn: Turn, has_env: bool) -> dict[str, Any]:
    env_fields = {
        "observation": _plain_messages(turn.observation),
        "rewards": dict(turn.rewards),
        "invalid": turn.invalid,
    }
    return {
        "prompt_ids": turn.prompt_ids,
        "response_ids": turn.response_ids,
        "text": turn.text,
        **({"tool_calls": turn.message["tool_calls"]} if "tool_calls" in turn.message else {}),
        "truncated": turn.truncated,
        **(env_fields if has_env else {}),
        **({} if turn.call is None else {"call": _call_record(turn.call)}),
        **(_fork_record(turn) if turn.pieces else {}),
    }


def _fork_record(turn: Turn) -> dict[str, Any]:
    """Describe each piece by the reply's tokens that it came after, and by how many of `response_ids` it has."""
    start = len(turn.prompt_ids)
    pieces = [{"after": piece.prompt_ids[start:], "tokens": len(piece.response_ids)} for piece in turn.pieces]
    return {"pieces": pieces, "critical_path": turn.critical_path}


def _call_record(call: CallContext) -> dict[str, Any]:
    """Describe what an agent sent. A call has the same tools as its parent."""
    tools = [tool["function"]["name"] for tool in call.tools] if call.parent is None else []
    return {"parent": call.parent, "messages": _plain_messages(call.messages), **({"tools": tools} if tools else {})}


def _optional_fields(episode: Episode) -> dict[str, Any]:
    origin = None if episode.origin == "sampled" else episode.origin
    fields = {
        "opening": _plain_messages(episode.opening),
        "ending": episode.ending,
        "notes": dict(episode.notes),
        "origin": origin,
        "failed": sorted(episode.failed),
        "unjudged": sorted(episode.unjudged),
    }
    return {name: value for name, value in fields.items() if value}


def _message_text(message: Message) -> str:
    parts = (words_in(message.get("content") or "", MARK), str(message.get("tool_calls") or ""))
    return "\n".join(filter(None, parts))


def _plain_messages(messages: Sequence[Message]) -> list[dict[str, str]]:
    return [{"role": m["role"], "content": _message_text(m)} for m in messages]
