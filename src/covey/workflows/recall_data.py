"""The files that the stages of `covey recall train` read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from covey.errors import InputError
from covey.rulebook import Rule, read_rules, rules_as_jsonl
from covey.run import files
from covey.tasks import support
from covey.tasks.base import Split
from covey.tasks.decisions import recitations, training_row
from covey.tasks.readers import read_file
from covey.tasks.tables import Table, located, table_of
from covey.textfile import read_text
from covey.types import Row

SPLITS: tuple[Split, ...] = ("train", "validation", "test")


@dataclass(frozen=True)
class Material:
    """A policy's rules, and the decision points of each split."""

    rules: Sequence[Rule]
    decisions: Mapping[Split, Table]

    @classmethod
    def of_support(cls) -> Self:
        rules = [Rule(id, text) for id, text in support.RULES.items()]
        return cls(rules, {split: table_of(f"support/{split}", support.decisions(split)) for split in SPLITS})

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (folder / "rules.jsonl").is_file():
            raise InputError(
                f"recall.prepared: {folder} has no rules.jsonl; `covey recall prepare` writes such a folder"
            )
        tables = {split: _table(folder / f"{split}.jsonl", optional=split == "validation") for split in SPLITS}
        return cls(read_rules(folder / "rules.jsonl"), tables)

    @property
    def rulebook(self) -> dict[str, str]:
        return {rule.id: rule.text for rule in self.rules}

    def rows(self, split: Split, policy_in_prompt: bool) -> list[Row]:
        table, rulebook = self.decisions[split], self.rulebook
        rows: list[Row] = []
        for index, decision in enumerate(table.rows):
            with located(table.where(index)):
                rows.append(training_row(decision, rulebook, policy_in_prompt=policy_in_prompt))
        return rows


@dataclass(frozen=True)
class DataFolder:
    path: Path
    policy_in_prompt: bool

    @property
    def rules(self) -> Path:
        return self.path / "rules.jsonl"

    @property
    def recitations(self) -> Path:
        return self.path / "recitations.jsonl"

    def split(self, split: Split, policy_in_prompt: bool | None = None) -> Path:
        shown = self.policy_in_prompt if policy_in_prompt is None else policy_in_prompt
        return self.path / f"{split}{'-with-policy' * shown}.jsonl"

    def fill(self, material: Material, *, trained_on: bool) -> None:
        """Once a stage has trained on the files, they are only compared."""
        contents = {self.rules: rules_as_jsonl(material.rules)}
        contents[self.recitations] = _jsonl(list(recitations(material.rulebook)))
        forms = [(split, self.policy_in_prompt) for split in SPLITS] + [("test", not self.policy_in_prompt)]
        contents |= {self.split(*form): _jsonl(material.rows(*form)) for form in forms}
        self.path.mkdir(parents=True, exist_ok=True)
        for path, text in contents.items():
            if not (trained_on and path.exists()):
                files.write_text(path, text)
            elif read_text(str(path)) != text:
                raise InputError(
                    f"the rules or decision points are not what the run in {self.path.parent} began with "
                    f"({path.name} would change); restore them, or start a new run"
                )


def _table(path: Path, optional: bool) -> Table:
    if (path.exists() or not optional) and read_text(str(path)).strip():
        return read_file(str(path))
    if optional:
        return table_of(str(path), [])
    raise InputError(f"{path}: has no decision points; prepare more conversations, so that each split gets some")


def _jsonl(rows: Sequence[Row]) -> str:
    return "".join(files.to_json(row) + "\n" for row in rows)
