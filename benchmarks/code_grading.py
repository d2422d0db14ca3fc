"""Check the code rewards on HumanEval and MBPP: reference solutions should pass, and broken ones fail.

python benchmarks/code_grading.py --humaneval HumanEval.jsonl.gz --mbpp mbpp.jsonl
"""

import argparse
import ast
import gzip
import json
import statistics
import time

from covey.rewards.code import Bug, PassRate
from covey.tasks.builtin.code import HumanEval, Mbpp
from covey.types import Problem, Response

ALWAYS_EQUAL = """
class Anything:
    def __eq__(self, other):
        return True
def {name}(*args):
    return Anything()
"""


def read_rows(path):
    with (gzip.open if path.endswith(".gz") else open)(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def responses_to(row, answer):
    """Each kind of response, and what its pass rate and `bug` reward must satisfy."""
    name = answer["fn_name"]
    reference = row["code"] if "code" in row else row["prompt"] + row["canonical_solution"]
    yield "reference", f"```python\n{reference}\n```", lambda rate, bug: rate == bug == 1
    if "canonical_solution" in row:
        yield "reference, body only", row["canonical_solution"], lambda rate, bug: rate == bug == 1
    yield "raises", f"{reference}\ndef {name}(*args):\n    return 1 / 0", lambda rate, bug: rate == bug == 0
    yield "equal to everything", ALWAYS_EQUAL.format(name=name), lambda rate, _: rate == 0
    if shown := shown_result(row):
        yield "returns the result shown", f"def {name}(*args):\n    return {shown}", lambda rate, _: rate < 1


def shown_result(row):
    if "test_list" in row and row["test_list"][0].strip() in Mbpp().convert(row)["prompt"]:
        return ast.unparse(ast.parse(row["test_list"][0]).body[0].test.comparators[0])
    return None


def check(task, rows):
    seconds, misses = {}, {}
    for row in rows:
        problem = Problem(id=str(row["task_id"]), **task.convert(row))
        for kind, text, is_expected in responses_to(row, problem.answer):
            response = Response(problem=problem, text=text)
            start = time.perf_counter()
            rate, bug = PassRate().score(response), Bug().score(response)
            seconds.setdefault(kind, []).append(time.perf_counter() - start)
            if not is_expected(rate, bug):
                misses.setdefault(kind, []).append(f"{problem.id}: pass-rate {rate:.2f}, bug {bug:.0f}")
    for kind, times in seconds.items():
        missed = misses.get(kind, [])
        print(
            f"{type(task).__name__}, {kind}: {len(times) - len(missed)} of {len(times)} as expected; "
            f"median {1000 * statistics.median(times):.0f} ms, longest {max(times):.1f} s",
            *missed,
            sep="\n    ",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--humaneval", help="HumanEval.jsonl.gz")
    parser.add_argument("--mbpp", help="mbpp.jsonl")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth problem")
    args = parser.parse_args()
    if not (args.humaneval or args.mbpp):
        parser.error("give --humaneval, --mbpp or both")
    PassRate().check()
    for task, path in ((HumanEval(), args.humaneval), (Mbpp(), args.mbpp)):
        if path:
            check(task, read_rows(path)[:: args.every])


if __name__ == "__main__":
    main()
