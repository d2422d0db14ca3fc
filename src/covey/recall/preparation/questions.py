"""What the teacher is asked. A change to these words makes every cached reply useless."""

from collections.abc import Sequence

from covey.recall.preparation.points import DecisionPoint, Label
from covey.recall.preparation.teacher import Chat
from covey.rulebook import Rule
from covey.types import Message

MOST_RULES = 5
MOST_WORDS = 80

# Described and not shown, since a small model copies a pattern word for word.
_FORM = (
    'in exactly two lines. The first is "Rules:" and the ids, with commas between them, or the word none. '
    'The second is "Thought:" and the thought.'
)
_TASK = f"""\
Which rules decide this next step, and how does the agent get from them to the step?
- List the fewest rules that it needs, and at most {MOST_RULES}. Leave out rules that hold at every step, unless this \
step turns on them.
- Write the thought as the agent, just before it acts, in one to three sentences. Apply the rules to the facts of the \
conversation. Do not quote the rules or name their ids, and do not let on that you were shown the step.

Answer {_FORM}"""
_REVIEW = """\
Judge this label. Is a rule listed that the step does not need? Is one missing that it does need? Does the thought \
misstate a rule or a fact, or fail to lead to the step?

Answer in one line: `Verdict: good`, or `Verdict: bad` and then what is wrong."""


class LabelPrompts:
    """Each is one message of the user's, which every chat template takes. The rules lead, for prefix caches."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        listed = "\n".join(f"[{rule.id}] {rule.text}" for rule in rules)
        self._policy = f"You explain how an agent follows these rules.\n\n<rules>\n{listed}\n</rules>"

    def label(self, point: DecisionPoint) -> Chat:
        return [{"role": "user", "content": f"{self._case(point)}\n\n{_TASK}"}]

    def review(self, point: DecisionPoint, label: Label) -> Chat:
        written = f"<label>\nRules: {', '.join(label.rules) or 'none'}\nThought: {label.thought}\n</label>"
        return [{"role": "user", "content": f"{self._case(point)}\n\n{written}\n\n{_REVIEW}"}]

    def _case(self, point: DecisionPoint) -> str:
        conversation = "\n".join(map(spoken, point.prompt))
        step = spoken(point.action)
        return f"{self._policy}\n\n<conversation>\n{conversation}\n</conversation>\n\n<next_step>\n{step}\n</next_step>"


def sent_back(chat: Chat, answer: str, fault: str) -> Chat:
    again = f"That cannot be used: {fault}. Answer again, {_FORM}"
    return [*chat, {"role": "assistant", "content": answer or "(nothing)"}, {"role": "user", "content": again}]


def opening_of_answer(chat: Chat) -> str:
    """The word that the answer has to start with."""
    return "Verdict:" if chat[-1]["content"].endswith(_REVIEW) else "Rules:"


def spoken(message: Message) -> str:
    speaker = "agent" if message["role"] == "assistant" else message["role"]
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [f"{speaker} calls {function['name']}({function['arguments']})" for function in functions]
    return "\n".join([f"{speaker}: {message.get('content', '')}"] * bool(message.get("content") or not calls) + calls)
