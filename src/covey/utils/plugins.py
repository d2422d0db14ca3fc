"""Loads a user's reward, task or algorithm part from `file.py:name` or `package.module:name`."""

import ast
import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from pydantic import BeforeValidator

from covey.errors import InputError, describe_unknown
from covey.utils.settings import absolute

NOT_IMPORTABLE = "<python>"
"""Replaces the file or module in the saved name of a callable that cannot be imported."""


_loaded_as: dict[str, str] = {}
"""The module name under which each file was last loaded."""


def is_plugin(name: str) -> bool:
    """Whether a name refers to a file or module, as opposed to a built-in."""
    return ":" in name or name.endswith(".py")


def split(name: str) -> tuple[str, str]:
    """Split a name into its file or module and its attribute, which is empty if none was given."""
    if name.endswith(".py"):
        return name, ""
    location, _, attribute = name.rpartition(":")
    return location, attribute


def file_of(name: str) -> str | None:
    """Return the file that a name refers to, or None for a module or a built-in."""
    location = split(name)[0]
    return location if location.endswith(".py") else None


def normalize_name(name: Any) -> Any:
    """Normalise a name: lower-case a built-in's, and make the file of a plugin's absolute."""
    if isinstance(name, str) and not is_plugin(name):
        return name.lower()
    if not isinstance(name, str) or file_of(name) is None:
        return name
    file, attribute = split(name)
    path = absolute(os.path.join(getattr(name, "folder", ""), os.path.expanduser(file)))
    return f"{path}:{attribute}" if attribute else path


PluginName = Annotated[str, BeforeValidator(normalize_name)]
"""A built-in's name, or a plugin's with its file resolved."""


def load(name: str, default: str = "") -> Any:
    """Import and return the named object. `default` is the attribute to take from a bare `file.py`."""
    location, attribute = split(name)
    attribute = attribute or default
    if location == NOT_IMPORTABLE:
        raise InputError(
            f"{attribute} was passed as a Python object, so it cannot be loaded from a file; pass it again"
        )
    if not attribute:
        raise InputError(f"{name}: name the function or class in the file, as {os.path.basename(name)}:NAME")
    if location.endswith(".py") and not os.path.isfile(location):
        raise InputError(f"{location}: no such file")
    try:
        module = _import_file(location) if location.endswith(".py") else importlib.import_module(location)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{_error_location(error, location)}: cannot be imported: {type(error).__name__}: {error}"
        ) from error
    if not hasattr(module, attribute):
        public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"{location}: {describe_unknown('name', attribute, public)}")
    return getattr(module, attribute)


def source_files(name: str) -> list[str]:
    """List a plugin's own file, and then the user's files that it imports, directly or through one another.

    The import statements are read and nothing is run, so a module that is imported by a computed name is not found.
    Installed packages are left out.
    """
    location = split(name)[0]
    if location.endswith(".py"):
        chain = [Path(absolute(location))] if os.path.isfile(location) else []
    else:
        chain = _files_of_module(location, plugin_folder=None)
    if not chain:
        return []
    own, found, pending = chain[-1], set(chain), list(chain)
    while pending:
        new = set(_files_imported_by(pending.pop(), plugin_folder=own.parent)) - found
        found |= new
        pending += new
    return [str(file) for file in (own, *sorted(found - {own}))]


def short_name(function: Callable[..., Any]) -> str:
    """Return a callable's name, looking through `functools.partial`."""
    function = _without_partial(function)
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def saved_name(function: Callable[..., Any]) -> str:
    """Return the `file.py:name` or `module:name` that loads this callable, or a placeholder if none does."""
    name, module = short_name(function), module_of(function)
    if module is None or getattr(module, name, None) is not function or not is_importable(module):
        return f"{NOT_IMPORTABLE}:{name}"
    file = getattr(module, "__file__", None) or ""
    # A lone file may be on `sys.path` only because it lies beside the user's script.
    installed = file.startswith(tuple(sysconfig.get_path(kind) for kind in ("purelib", "platlib", "stdlib")))
    lone_file = file.endswith(".py") and not module.__package__ and not installed
    return f"{file if lone_file else module.__name__}:{name}"


def module_of(function: Callable[..., Any]) -> ModuleType | None:
    """Return the module that defines a callable, looking through `functools.partial`."""
    return inspect.getmodule(_without_partial(function))


def is_importable(module: ModuleType) -> bool:
    """Whether a process with our `sys.path` finds this module by name, and would not be rerunning our script."""
    spec = getattr(module, "__spec__", None)
    if module.__name__ == "__main__" or spec is None or getattr(spec, "_initializing", False):
        return False
    parent = module.__name__.rpartition(".")[0]
    if parent:
        package = sys.modules.get(parent)
        found = PathFinder.find_spec(module.__name__, getattr(package, "__path__", []))
        return package is not None and found is not None and is_importable(package)
    specs = (finder.find_spec(module.__name__, None) for finder in sys.meta_path)
    found = next(filter(None, specs), None)
    return found is not None and found.origin == spec.origin


def _without_partial(function: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    return function


def _import_file(path: str) -> ModuleType:
    file, sources = Path(absolute(path)), source_files(path)
    # Keyed by content too, so that files edited between two runs in one notebook are read again.
    contents = [(source, Path(source).read_bytes()) for source in sources]
    key = "covey_plugin_" + hashlib.sha256(ascii(contents).encode()).hexdigest()[:16]
    if key not in sys.modules:
        if _loaded_as.get(path, key) != key:
            _unload([source for source in sources[1:] if Path(source).is_relative_to(file.parent)])
        _loaded_as[path] = key
        module = sys.modules[key] = ModuleType(key)
        module.__file__ = path
        _add_to_path(file.parent)  # so that it can import the files beside it
        try:
            if root := _package_root(file):
                module.__package__ = _import_package(f"{key}_package", root, file.parent)
            exec(compile(file.read_bytes(), path, "exec"), vars(module))
        except BaseException:
            for name in [name for name in list(sys.modules) if name.startswith(key)]:
                del sys.modules[name]
            raise
    return sys.modules[key]


def _unload(files: Sequence[str]) -> None:
    """Make the next import of these files read them again."""
    for name, module in list(sys.modules.items()):
        if name != "__main__" and getattr(module, "__dict__", {}).get("__file__") in files:
            del sys.modules[name]
    importlib.invalidate_caches()


def _add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _package_root(file: Path) -> Path | None:
    """Return the top folder of the package that a file's relative imports refer to, or None if it has none."""
    levels = max((node.level for node in _imports_in(file) if isinstance(node, ast.ImportFrom)), default=0)
    if not levels:
        return None
    root = file.parents[:levels][-1]
    while root.name.isidentifier() and (root.parent / "__init__.py").is_file():
        root = root.parent
    return root


def _import_package(name: str, root: Path, folder: Path) -> str:
    """Import `root` as the package `name`, so that folders of the same name do not clash. Return `folder`'s name."""
    spec = ModuleSpec(name, None, is_package=True)
    if (init := root / "__init__.py").is_file():
        spec = importlib.util.spec_from_file_location(name, init) or spec
        _add_to_path(root.parent)  # its modules may also import one another by their full names
    spec.submodule_search_locations = [str(root)]
    package = sys.modules[name] = importlib.util.module_from_spec(spec)
    if spec.loader is not None:
        spec.loader.exec_module(package)
    return importlib.import_module(".".join([name, *folder.relative_to(root).parts])).__name__


def _imports_in(file: Path) -> list[ast.Import | ast.ImportFrom]:
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):  # importing the file reports this, with the line
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]


def _files_imported_by(file: Path, plugin_folder: Path) -> Iterator[Path]:
    if root := _package_root(file):
        yield from _files_along(root, ["", *file.parent.relative_to(root).parts])
    for node in _imports_in(file):
        for alias in node.names:
            # In `from a import b`, b may be a module.
            name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) and node.module else alias.name
            if isinstance(node, ast.ImportFrom) and node.level:
                yield from _files_along(file.parents[: node.level][-1], name.split("."))
            else:
                yield from _files_of_module(name, plugin_folder)


def _files_of_module(name: str, plugin_folder: Path | None) -> list[Path]:
    """Return the user's files that importing a module runs: each package's `__init__.py`, then the module."""
    parts = name.split(".")
    if parts[0] in ("covey", "__main__") or not parts[0].isidentifier():
        return []
    try:
        spec = importlib.util.find_spec(parts[0])
    except ValueError:  # it was made in memory
        return []
    if spec is None and plugin_folder is not None:
        # Loading the plugin would put its folder on the path, and the folder that holds its package.
        inside = [
            parent.parent for parent in (plugin_folder, *plugin_folder.parents) if (parent / "__init__.py").is_file()
        ]
        return next(filter(None, (_files_along(folder, parts) for folder in (plugin_folder, *inside[-1:]))), [])
    if spec is None or not (spec.submodule_search_locations or spec.has_location):
        return []
    locations = [Path(absolute(location)) for location in spec.submodule_search_locations or [spec.origin or ""]]
    return [
        file for location in locations if not _is_installed(location) for file in _files_along(location.parent, parts)
    ]


def _files_along(folder: Path, parts: Sequence[str]) -> list[Path]:
    """Return the files of the packages and module along a dotted name, starting from a folder."""
    files = []
    for part in parts:
        package, module = folder / part / "__init__.py", folder / f"{part}.py"
        if package.is_file():
            files.append(package)
        elif module.is_file():
            return [*files, module]
        folder /= part
    return files


def _is_installed(location: Path) -> bool:
    in_library = location.is_relative_to(sysconfig.get_path("stdlib"))
    return in_library or not {"site-packages", "dist-packages"}.isdisjoint(location.parts)


def _error_location(error: BaseException, location: str) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == location]
    return f"{location}:{lines[-1]}" if lines else location
