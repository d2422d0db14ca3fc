"""Validating and saving the `task.environment` and `task.tools` settings."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer

from covey.envs.base import Environment
from covey.envs.tools import Tool
from covey.errors import InputError
from covey.utils import plugins

Named = str | Callable[..., Any]

ENVIRONMENT_REWARDS = ("environment", {"name": "success", "weight": 0.0})


def environment_class(given: Named) -> type[Environment]:
    """Load an environment class by name if needed, and check that it can be used."""
    if isinstance(given, str) and not plugins.is_plugin(given):
        raise InputError(
            f"should be FILE.py:CLASS or MODULE:CLASS, not {given!r}; to use a built-in environment, set task.name"
        )
    found = plugins.load(given) if isinstance(given, str) else given
    if not (inspect.isclass(found) and issubclass(found, Environment)):
        raise InputError(f"{name_in_config(given)} is not a subclass of covey.Environment")
    if found.step is Environment.step:
        raise InputError(f"{found.__name__} has no step method")
    return found


def name_in_config(given: Named) -> str:
    """Return the name under which a class or function is written to a run's config."""
    return given if isinstance(given, str) else plugins.saved_name(given)


def _is_placeholder(given: Any) -> bool:
    """Return whether a saved config only names an object that was passed from Python and must be passed again."""
    return isinstance(given, str) and given.startswith(plugins.NOT_IMPORTABLE)


def _checked_environment(given: Any) -> Any:
    if not _is_placeholder(given := plugins.normalize_name(given)):
        environment_class(given)
    return given


def _checked_tools(given: Any) -> Any:
    listed = [plugins.normalize_name(tool) for tool in (given if isinstance(given, list | tuple) else [given])]
    names = [Tool(tool).name for tool in listed if not _is_placeholder(tool)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two tools are called {repeated[0]!r}")
    return listed


_Saved = Annotated[Named, PlainSerializer(name_in_config, when_used="json")]
EnvironmentName = Annotated[_Saved, BeforeValidator(_checked_environment)]
ToolNames = Annotated[tuple[_Saved, ...], BeforeValidator(_checked_tools)]
