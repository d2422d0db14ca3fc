"""What users may rely on is listed in public_api.txt. Lines may be added; changing or removing one breaks users.

After adding to the surface, rewrite the list: python tests/test_public_api.py
"""

import dataclasses
import inspect
import json
import re
from pathlib import Path
from typing import get_args

import typer

import covey
from covey.algorithm.parts import Part
from covey.algorithm.registry import PARTS, PRESETS
from covey.cli.commands import app
from covey.lab_models.build import LAB_SPECS
from covey.recall.config import RecallConfig, TeacherConfig
from covey.rewards.registry import REWARDS
from covey.run.findings import Finding
from covey.tasks.registry import TASKS
from covey.utils import plugins
from covey.utils.settings import Section

PINNED = Path(__file__).with_name("public_api.txt")


def surface():
    for name in covey.__all__:
        yield from python_lines(f"covey.{name}", getattr(covey, name))
    yield from python_lines("covey.Run.findings[]", Finding)
    yield from command_lines("covey", typer.main.get_command(app))
    yield from (f"lab {name}" for name in LAB_SPECS)
    for prefix, section in {"": covey.Config, "recall.": RecallConfig, "teacher.": TeacherConfig}.items():
        yield from key_lines(f"key {prefix}", section)
    yield from (f"preset {name} = {written(parts)}" for name, parts in PRESETS.items())
    built_ins = {f"{kind} {name}": part for kind, parts in PARTS.items() for name, part in parts.items()}
    for kind, places in {"task": TASKS, "reward": REWARDS}.items():
        built_ins |= {f"{kind} {name}": plugins.load(place) for name, place in places.items()}
    for name, section in built_ins.items():
        yield name
        yield from key_lines(f"{name}: ", section)


def python_lines(name, thing):
    if not inspect.isclass(thing):
        yield f"{name}{signature(thing)}"
        return
    # What comes from Section and pydantic is how settings are read, and no promise.
    owners = [owner for owner in thing.__mro__ if owner.__module__.startswith("covey.") and owner is not Section]
    bases = [base.__name__ for base in thing.__mro__[1:] if base.__name__ in covey.__all__ or base is Exception]
    yield f"class {name}({', '.join(bases)})"
    if dataclasses.is_dataclass(thing):
        yield f"{name}{signature(thing)}"
    elif issubclass(thing, Section) and thing is not covey.Config:
        yield from key_lines(f"{name}.", thing)
    fields = getattr(thing, "__dataclass_fields__", {})
    for member in sorted({member for owner in owners for member in vars(owner)} - set(fields)):
        value = inspect.getattr_static(thing, member)
        special = member == "__call__" or (member == "__init__" and not fields)
        if member.startswith(("_", "model_config", "model_post_init")) and not special:
            continue
        if isinstance(value, property):
            yield f"{name}.{member}"
        else:
            yield f"{name}.{member}{signature(value) if callable(value) else f' = {written(value)}'}"


def signature(function):
    """Without annotations, whose text differs between versions of Python."""
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return re.sub(r"<function .*?>|<factory>", "...", str(inspect.Signature(parameters)))


def command_lines(name, command):
    yield f"command {name}"
    for parameter in command.params:
        flag = parameter.opts[0] if parameter.param_type_name == "option" else parameter.metavar or parameter.name
        yield f"command {name} {flag} = {'required' if parameter.required else written(parameter.default)}"
    for word, inner in sorted(getattr(command, "commands", {}).items()):
        yield from command_lines(f"{name} {word}", inner)


def key_lines(prefix, section, listed=None):
    """A kind of table that occurs in several places has its keys listed at the first."""
    listed = {} if listed is None else listed
    for key, field in section.model_fields.items():
        if key == "name" and issubclass(section, Part):
            continue
        members = list(members_of(field.annotation))
        tables = [m for m in members if inspect.isclass(m) and issubclass(m, Section) and not issubclass(m, Part)]
        default = "required" if field.is_required() else "{}" if field.default_factory else written(field.default)
        choices = [member for member in members if isinstance(member, str)]
        yield f"{prefix}{key} = {default}" + (f"  ({', '.join(choices)})" if choices else "")
        for table in tables:
            if (first := listed.setdefault(table, f"{prefix}{key}.")) == f"{prefix}{key}.":
                yield from key_lines(first, table, listed)
            else:
                yield f"{prefix}{key}.* as {first}*"


def members_of(annotation):
    yield annotation
    for inner in get_args(annotation):
        yield from members_of(inner)


def written(value):
    return json.dumps(value, default=lambda regex: regex.pattern)


def test_the_public_surface_is_as_pinned():
    assert list(surface()) == PINNED.read_text(encoding="utf-8").splitlines()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()), encoding="utf-8")
