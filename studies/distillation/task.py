"""The built-in sums as plain text after two examples, so that a response is about five tokens."""

from covey.tasks.builtin.arithmetic import Arithmetic
from covey.types import Row

EXAMPLES = "12 + 35 = 47\n58 + 26 = 84\n"


class Sums(Arithmetic):
    def rows(self, split: str) -> list[Row]:
        questions = ((row["prompt"].removeprefix("What is ").rstrip("?"), row["answer"]) for row in super().rows(split))
        shown = ("12 + 35", "35 + 12", "58 + 26", "26 + 58")
        return [{"prompt": f"{EXAMPLES}{text} =", "answer": answer} for text, answer in questions if text not in shown]
