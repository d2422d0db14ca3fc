"""Whether two runs were graded alike, which they must be for their scores to be paired."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from covey import plugins
from covey.compare.scores import LENGTH
from covey.compare.settings import FlatSettings

_REWARD_KEY = re.compile(r"(?P<owner>(?:task\.(?:sources|test)\..+?\.)?)rewards\.(?P<place>\d+)\.(?P<inner>.+)")
_NOT_IN_THE_VALUE = ("weight", "timeout", "in_process")


@dataclass(frozen=True, kw_only=True)
class Grading:
    """How a run's evaluations are graded."""

    rules: Mapping[str, Mapping[str, Any]]
    """The success rule of each test set."""
    settings: FlatSettings
    code: Mapping[str, str] = field(default_factory=dict)
    """The digest of each file of grading code. A run of format 1 recorded none."""

    def mismatch(self, other: "Grading", measure: str) -> str | None:
        """Why `measure` means something else in the other run, or None if it means the same."""
        kind, _, name = measure.partition("/")
        if kind == LENGTH:
            return None
        if files := _edited(self.code, other.code):
            return f"the grading code was edited between them ({', '.join(files)})"
        labels = [name]
        if kind != "reward":
            sets = [each for each in self.rules if name in ("", each)]
            if any(self.rules[each] != other.rules.get(each) for each in sets):
                return "they are judged by different success rules; give them the same task.success"
            labels = [term for each in sets for term in _terms(self.rules[each]["reward"])]
        by_content = bool(self.code and other.code)
        ours, theirs = self._definitions(by_content), other._definitions(by_content)
        for label in labels:  # the list grows by the rewards on which these are conditional
            for key in (key for key in ours if key[1] == label and key in theirs):
                if ours[key] != theirs[key]:
                    return f"the reward {label!r} is defined differently in each"
                if (condition := ours[key].get("only_if.reward")) and condition not in labels:
                    labels.append(condition)
        return None

    def _definitions(self, by_content: bool) -> dict[tuple[str, str], FlatSettings]:
        """The settings that decide each listed reward's value, by the table that lists it and by its logged name."""
        tables: dict[tuple[str, str], FlatSettings] = {}
        for key, value in self.settings.items():
            if (found := _REWARD_KEY.fullmatch(key)) and found["inner"] not in _NOT_IN_THE_VALUE:
                tables.setdefault((found["owner"], found["place"]), {})[found["inner"]] = value
        for table in tables.values():
            if file := plugins.file_of(table["name"]):  # a project may have been moved
                known_by = self.code.get(file, file) if by_content else PurePath(file).name
                table["name"] = (known_by, plugins.split(table["name"])[1])
        return {
            (owner, label): table
            for (owner, _), table in tables.items()
            for label in table.get("keys") or [table["label"]]
        }


def code_only(digests: Mapping[str, str]) -> dict[str, str]:
    """Drop the chat template from a run's grading code. Between arms it is part of the model and not of the test."""
    return {file: digest for file, digest in digests.items() if file.endswith(".py") or file.startswith("<")}


def _terms(reward: str) -> list[str]:
    """The names in a rule's `reward`, which may be a weighted sum such as "(a + 0.1 × b)"."""
    return [reward, *re.split(r"[()]| [-+×] ", reward)]


def _edited(one: Mapping[str, str], other: Mapping[str, str]) -> list[str]:
    """The files that both have, with different contents. If the whole project has moved, files match by name."""
    if one.keys() & other.keys():
        return sorted(file for file in one.keys() & other.keys() if one[file] != other[file])
    ours, theirs = ({(PurePath(file).name, digest) for file, digest in code.items()} for code in (one, other))
    return sorted({name for name, _ in ours - theirs} & {name for name, _ in theirs - ours})
