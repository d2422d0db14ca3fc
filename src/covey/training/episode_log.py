"""Groups as lines of `episodes.jsonl`."""

from collections.abc import Iterator, Sequence
from typing import Any

from covey.data.images import MOST_SHOWN
from covey.data.images.parts import MARK, words_in
from covey.learner.learner import StepResult
from covey.run import logs as turns
from covey.run.logs import image_name
from covey.run.writer import RunWriter
from covey.types import Episode, Group, Message, Turn

_LONGEST_ANSWER = 1000  # characters; a code task's answer is its whole test suite


def log_episodes(writer: RunWriter, step: int, groups: Sequence[Group], learned: StepResult, most: int) -> None:
    """Whole groups, while they fit in `most` lines. Their images come first, since a report may be reading along."""
    logged = [group for count, group in enumerate(groups, 1) if count * len(group.episodes) <= most]
    writer.keep_images(picture for group in logged for picture in group.problem.images[:MOST_SHOWN])
    writer.append("episodes", _lines(step, logged, learned))


def _lines(step: int, groups: Sequence[Group], learned: StepResult) -> Iterator[dict[str, Any]]:
    for number, group in enumerate(groups):
        problem, advantages = group.problem, learned.advantages[number]
        for k, (episode, advantage, outcome) in enumerate(zip(group.episodes, advantages, group.outcomes, strict=True)):
            yield {
                "step": step,
                "group": number,
                "problem_id": problem.id,
                "source": problem.source,
                "prompt": problem.prompt if isinstance(problem.prompt, str) else _shown(problem.prompt),
                **({"images": list(map(image_name, problem.images))} if problem.images else {}),
                "answer": None if problem.answer is None else str(problem.answer)[:_LONGEST_ANSWER],
                "turns": turns.pack([_turn(turn, played=episode.ending is not None) for turn in episode.turns]),
                "rewards": dict(episode.rewards),
                "outcome": outcome,
                "advantage": advantage,
                **({} if learned.values is None else {"values": learned.values[number][k]}),
                **({} if learned.gates is None else {"gate": learned.gates[number]}),
                **_optional(episode),
            }


def _turn(turn: Turn, played: bool) -> dict[str, Any]:
    answered = {"observation": _shown(turn.observation), "rewards": dict(turn.rewards), "invalid": turn.invalid}
    return {
        "prompt_ids": turn.prompt_ids,
        "response_ids": turn.response_ids,
        "text": turn.text,
        "truncated": turn.truncated,
        **(answered if played else {}),
    }


def _optional(episode: Episode) -> dict[str, Any]:
    origin = None if episode.origin == "sampled" else episode.origin
    fields = {
        "opening": _shown(episode.opening),
        "ending": episode.ending,
        "notes": dict(episode.notes),
        "origin": origin,
        "failed": sorted(episode.failed),
    }
    return {name: value for name, value in fields.items() if value}


def _words(message: Message) -> str:
    return words_in(message["content"], MARK) if message.get("content") else str(message.get("tool_calls") or "")


def _shown(messages: Sequence[Message]) -> list[dict[str, str]]:
    return [{"role": m["role"], "content": _words(m)} for m in messages]
