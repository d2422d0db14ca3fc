"""Token ids for turns that the model did not sample as they stand."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from covey.model.chat import ChatRenderer
from covey.model.conversation import Conversation
from covey.model.transcripts import DemonstrationEncoder
from covey.tasks import prompts
from covey.types import Demonstration, Message, Problem, Turn


@dataclass(frozen=True)
class TurnEncoder:
    renderer: ChatRenderer
    transcriber: DemonstrationEncoder

    def turns(self, problem: Problem, opening: Sequence[Message], turns: Sequence[Turn]) -> Iterator[Turn]:
        """Each in the context that the turns before it make. One whose context or text is new loses its log-probs."""
        if opening:
            problem = replace(problem, prompt=prompts.with_opening(problem.prompt, opening))
        conversation = Conversation(self.renderer, problem)
        for number, turn in enumerate(turns, 1):
            context, reply = conversation.ids, turn.response_ids
            if not reply or self.renderer.decode(reply) != turn.text:
                reply = self._encoded(problem, conversation.messages, turn)
            if (context, reply) == (turn.prompt_ids, turn.response_ids):
                yield turn
            else:
                yield replace(turn, prompt_ids=context, response_ids=reply, logprobs=(), entropies=())
            if number < len(turns):
                conversation.add(turn.text, reply, turn.observation)

    def _encoded(self, problem: Problem, before: Sequence[Message], turn: Turn) -> tuple[int, ...]:
        shown = Demonstration(
            problem=problem,
            messages=[*before, {"role": "assistant", "content": turn.text}],
            imitated=(len(before),),
            prefilled=before[-1]["role"] == "assistant",
        )
        [written] = self.transcriber.turns(shown)
        return written.response_ids[:-1] if turn.truncated else written.response_ids


def fits(turns: Sequence[Turn], context: int | None) -> bool:
    return context is None or all(len(turn.prompt_ids) + len(turn.response_ids) <= context for turn in turns)
