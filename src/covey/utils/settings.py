"""The base class of config sections, and paths that are relative to their config file."""

import os
from types import UnionType
from typing import Annotated, Any, Self, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError
from pydantic import model_validator as validator

from covey.errors import InputError, brief, unknown


class Section(BaseModel):
    """A frozen table of settings that refuses unknown keys, naming the nearest known one."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @validator(mode="before")
    @classmethod
    def _refuse_misfits(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        for key, value in table.items():
            setting = cls.model_fields.get(key)
            if setting is None and cls.model_config["extra"] == "forbid":
                raise KeyProblem(key, unknown("key", str(key), cls.model_fields))
            # pydantic would read `true` as 1.
            if setting is not None and isinstance(value, bool) and _is_numeric(setting.annotation):
                raise KeyProblem(key, f"should be a number, not {str(value).lower()}")
        return table

    @classmethod
    def read(cls, table: Any, where: str = "") -> Self:
        """Validate a table, and raise an `InputError` that names the key under `where`."""
        try:
            return cls.model_validate(table)
        except ValidationError as error:
            raise InputError(describe(error, where)) from None


def _is_numeric(annotation: Any) -> bool:
    """Whether a type, or a union of them, takes a number and no boolean."""
    members, pending = [], [annotation]
    while pending:
        member = pending.pop()
        inner = get_args(member) if get_origin(member) in (Annotated, Union, UnionType) else ()
        pending += inner
        members.append(member)
    return (int in members or float in members) and bool not in members


class KeyProblem(ValueError):
    """Raised in a section's validator to blame one of its keys."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def describe(error: ValidationError, where: str = "") -> str:
    """One line for the first fault: `rollout.prompts: should be greater than 0, not 0`."""
    faults = error.errors(include_url=False)
    fault = faults[0]
    cause = fault.get("ctx", {}).get("error")
    path = [where, *_keys(fault["loc"])]
    if isinstance(cause, KeyProblem):
        path.append(cause.key)
    if cause is not None:
        message = str(cause)
    elif fault["type"] == "missing":
        message = "is required"
    else:
        # A setting that takes several types gets a fault for each.
        alternatives = [f["msg"] for f in faults if _keys(f["loc"]) == _keys(fault["loc"])]
        expected = " or ".join(dict.fromkeys(text.removeprefix("Input should be ") for text in alternatives))
        message = f"should be {expected}" if fault["msg"].startswith("Input") else expected
        message += f", not {brief(fault['input'])}"
    key = ".".join(filter(None, path))
    return f"{key}: {message}" if key else message


def _keys(location: tuple[int | str, ...]) -> list[str]:
    """Drop the names that pydantic gives to the members of a union."""
    members = {"str", "int", "float", "bool", "constrained-int", "constrained-float", "callable"}
    return [str(key) for key in location if key not in members and "[" not in str(key)]


class Anchored(str):
    """A string read from a file. It remembers the file's folder, in case a setting takes it as a path."""

    folder = ""


def anchor(value: Any, folder: str) -> Any:
    """Mark every string in a parsed file with that file's folder."""
    if isinstance(value, dict):
        return {key: anchor(item, folder) for key, item in value.items()}
    if isinstance(value, list):
        return [anchor(item, folder) for item in value]
    if isinstance(value, str):
        value = Anchored(value)
        value.folder = folder
    return value


def absolute(path: Any) -> Any:
    """Resolve a path. Call it before pydantic has turned an `Anchored` into a plain string."""
    if not isinstance(path, str | os.PathLike):
        return path
    return os.path.abspath(os.path.join(getattr(path, "folder", ""), os.path.expanduser(path)))


def absolute_if_present(name: Any) -> Any:
    """Resolve what may be a path or a hub name."""
    path = absolute(name)
    return path if isinstance(path, str) and name != "" and os.path.exists(path) else name


AbsolutePath = Annotated[str, BeforeValidator(absolute)]
