"""The `environment` and `tools` settings: reading them, saving them, and what they make."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainSerializer

from covey.envs.base import Environment
from covey.envs.tools import Tool
from covey.errors import InputError
from covey.utils import plugins
from covey.utils import plugins as naming

Named = str | Callable[..., Any]

ENVIRONMENT_REWARDS = ("environment", {"name": "success", "weight": 0.0})


def environment_class(given: Named) -> type[Environment]:
    if isinstance(given, str) and not plugins.is_plugin(given):
        raise InputError(f"should be FILE.py:CLASS or MODULE:CLASS, not {given!r}; a built-in one goes in task.name")
    found = plugins.load(given) if isinstance(given, str) else given
    if not (inspect.isclass(found) and issubclass(found, Environment)):
        raise InputError(f"{saved(given)} is not a subclass of covey.Environment")
    if found.step is Environment.step:
        raise InputError(f"{found.__name__} has no step method")
    return found


def saved(given: Named) -> str:
    return given if isinstance(given, str) else naming.saved_name(given)


def _is_left_behind(given: Any) -> bool:
    """A run's config names objects that were given from Python, and are to be given again."""
    return isinstance(given, str) and given.startswith(naming.NOT_IMPORTABLE)


def _checked_environment(given: Any) -> Any:
    if not _is_left_behind(given := plugins.resolved(given)):
        environment_class(given)
    return given


def _checked_tools(given: Any) -> Any:
    listed = [plugins.resolved(tool) for tool in (given if isinstance(given, list | tuple) else [given])]
    names = [Tool(tool).name for tool in listed if not _is_left_behind(tool)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two tools are called {repeated[0]!r}")
    return listed


_Saved = Annotated[Named, PlainSerializer(saved, when_used="json")]
EnvironmentName = Annotated[_Saved, BeforeValidator(_checked_environment)]
ToolNames = Annotated[tuple[_Saved, ...], BeforeValidator(_checked_tools), Field(min_length=1)]
