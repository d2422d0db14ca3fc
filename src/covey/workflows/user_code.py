"""Digests of the user's own code: files with the modules that they import, and objects passed from Python."""

import dis
import functools
import hashlib
import inspect
import os
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from pydantic import BaseModel

from covey import naming, plugins
from covey.config import Config

_CONSTANTS = (str, bytes, int, float, complex, type(None))


def grading_code(config: Config) -> dict[str, str]:
    """The digests of rewards, tasks, environments, tools and any chat template, by file."""
    found = _digests([*_named_in(config.rewards), *_named_in(config.task)])
    if (template := config.model.chat_template) and os.path.isfile(template):
        found[template] = digest_of(Path(template).read_bytes())
    return found


def algorithm_code(config: Config) -> dict[str, str]:
    """The digests of the user's parts of the algorithm, by file."""
    parts = (part for _, part in config.algorithm.parts())
    return _digests([type(part) if part.name.startswith(naming.NOT_IMPORTABLE) else part.name for part in parts])


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _named_in(value: Any, key: str = "") -> Iterator[Any]:
    if isinstance(value, BaseModel | dict):
        for inner, item in value.items() if isinstance(value, dict) else value:
            if inner != "kwargs":
                yield from _named_in(item, inner)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _named_in(item, key)
    elif key in ("name", "environment", "tools") and (isinstance(value, str) or callable(value)):
        yield value


def _digests(named: list[Any]) -> dict[str, str]:
    found: dict[str, str] = {}
    for each in named:
        name = each if isinstance(each, str) else naming.saved_name(each)
        if name.startswith(naming.NOT_IMPORTABLE):
            described = found.get(name, "") + "\n".join(_describe(each, set()))  # lambdas share a name
            found[name] = digest_of(described.encode(errors="surrogatepass"))
        else:
            found |= {file: digest_of(Path(file).read_bytes()) for file in plugins.source_files(name)}
    return found


def _describe(value: Any, seen: set[int]) -> Iterator[str]:
    """An object's code, and the functions and constants that it uses. What it may change as it runs is left out."""
    if isinstance(value, _CONSTANTS):
        yield repr(value)
    elif isinstance(value, tuple):
        yield from (text for item in value for text in _describe(item, seen))
    elif isinstance(value, frozenset):
        yield from sorted(" ".join(_describe(item, set(seen))) for item in value)
    elif id(value) not in seen:
        seen.add(id(value))
        for part in _parts_of(value):
            yield from _describe(part, seen)


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, functools.partial):
        return [value.func, _frozen(value.args), _frozen(value.keywords)]
    if inspect.ismethod(value) or isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if not (inspect.ismodule(value) or callable(value)):
        return []
    module = inspect.getmodule(value) or (None if isinstance(value, FunctionType) else inspect.getmodule(type(value)))
    if module is not None and naming.is_importable(module):
        sources = plugins.source_files(f"{module.__name__}:_")
        wrapped = None if inspect.ismodule(value) else inspect.getattr_static(value, "__wrapped__", None)
        own = _used_by(value) if sources and isinstance(value, FunctionType) else []
        return [*(Path(file).read_bytes() for file in sources), wrapped, *own]
    if isinstance(value, FunctionType):
        return _used_by(value)
    if inspect.isclass(value):
        members = (
            item for name, item in vars(value).items() if callable(item) or name.isupper() or hasattr(item, "__get__")
        )
        return [*value.__bases__, *members]
    return [] if inspect.ismodule(value) else [type(value), getattr(value, "__wrapped__", None)]


def _used_by(function: FunctionType) -> list[Any]:
    instructions = [each for code in _nested(function.__code__) for each in dis.get_instructions(code)]
    assigned = {each.argval for each in instructions if each.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    names = dict.fromkeys(each.argval for each in instructions if each.opname == "LOAD_GLOBAL")
    used = {name: function.__globals__.get(name) for name in names} | dict(inspect.getclosurevars(function).nonlocals)
    values = (_frozen(item) if name.isupper() else item for name, item in used.items() if name not in assigned)
    return [function.__code__, function.__defaults__, _frozen(function.__kwdefaults__), *values]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _frozen(value: Any) -> Any:
    """A table of settings as constants, so that its content counts."""
    if isinstance(value, dict):
        return tuple((key, _frozen(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return frozenset(value) if isinstance(value, set) else value
