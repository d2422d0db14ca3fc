"""Any task of the reasoning-gym library, by name."""

import contextlib
import functools
import itertools
import json
import math
import os
import pickle
import random
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from pydantic import Field

from covey.errors import InputError
from covey.rewards.reasoning_gym import open_dataset, require_library
from covey.tasks.base import Split, Task
from covey.types import Row
from covey.utils.workers import ProcessGuard

INSTRUCTION = "Solve the problem. Put the final answer, and nothing else, between <answer> and </answer>."

_DEAL = ("test", "validation", *["train"] * 8)
_PATIENCE = 500
"""Generation stops after this many consecutive draws that fail or repeat a question."""


class ReasoningGym(Task):
    """Any task of the reasoning-gym library, chosen with `dataset`."""

    rewards: ClassVar[Sequence[str | Mapping[str, Any]]] = ("reasoning-gym",)

    dataset: str
    """The library's name for the task."""
    options: dict[str, Any] = Field(default_factory=dict)
    """That task's own settings, except `seed` and `size`."""
    train_size: int = Field(default=1000, ge=8, le=1_000_000)
    """Training problems. The test and validation sets each get an eighth as many."""

    def rows(self, split: Split) -> Sequence[Row]:
        require_library()
        count = self.train_size + 2 * math.ceil(self.train_size / 8)
        try:
            open_dataset(self.dataset, self.options)  # refuses a bad name or option
            entries = _generate(self.dataset, json.dumps(self.options, default=str), count)
        except InputError as error:
            raise InputError(f"task.{error}") from None
        # One stream, dealt out: item i comes from seed + i, so a seed for each split could overlap another's.
        dealt = zip(entries, itertools.cycle(_DEAL))
        return [{**entry, "options": self.options} for entry, its_split in dealt if its_split == split]

    def convert(self, row: Row) -> Row:
        if not isinstance(row.get("question"), str):
            raise InputError("a reasoning-gym row needs a 'question'")
        prompt = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": row["question"]}]
        return {"prompt": prompt, "answer": row.get("answer")}


@functools.lru_cache(maxsize=1)
def _generate(name: str, options: str, count: int) -> list[Row]:
    """Generate entries in a subprocess with a fixed PYTHONHASHSEED, since some generators iterate over sets."""
    environment = {**os.environ, "PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-P", "-m", __name__, name, options, str(count)]
    with contextlib.closing(ProcessGuard()) as guard:
        child = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, process_group=guard.group
        )
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise InputError(f"options: {name} failed to generate problems: {cause or f'exit status {child.returncode}'}")
    entries = pickle.loads(child.stdout)
    if len(entries) < len(_DEAL):
        raise InputError(
            f"options: they allow only {len(entries)} different questions, but {len(_DEAL)} are needed; "
            "widen their ranges"
        )
    return entries


def _write_entries(name: str, options: str, count: str) -> None:
    random.seed(0)  # some generators draw from the global stream
    with contextlib.redirect_stdout(sys.stderr):
        entries = list(itertools.islice(_new_entries(open_dataset(name, json.loads(options))), int(count)))
    pickle.dump(entries, sys.stdout.buffer)


def _new_entries(dataset: Any) -> Iterator[Row]:
    seen: set[str] = set()
    misses = 0
    for index in itertools.count():
        if misses == _PATIENCE:
            return
        misses += 1
        try:
            entry = dataset[index]
        except Exception:
            # Generators that search give up on some seeds.
            if not seen and misses == len(_DEAL):
                raise
            continue
        if entry["question"] not in seen:
            seen.add(entry["question"])
            misses = 0
            yield entry


if __name__ == "__main__":
    _write_entries(*sys.argv[1:])
