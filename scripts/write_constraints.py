"""Write constraints.txt from the installed versions of Covey's dependencies: python scripts/write_constraints.py"""

import tomllib
from importlib.metadata import requires, version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
HEADER = "# The versions that CI installs, for Python 3.11 on Linux. Written by scripts/write_constraints.py.\n"


def dependencies() -> set[str]:
    """Return everything that the `dev` extra needs, directly or not. Other installed packages are left out."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    seen: set[tuple[str, str]] = set()
    pending = [(project["name"], ""), (project["name"], "dev")]
    while pending:
        if (package := pending.pop()) in seen:
            continue
        seen.add(package)
        name, extra = package
        if name == project["name"]:
            lines = project["optional-dependencies"][extra] if extra else project["dependencies"]
        else:
            lines = requires(name) or []
        for needed in map(Requirement, lines):
            if needed.marker is None or needed.marker.evaluate({"extra": extra}):
                pending += [(canonicalize_name(needed.name), each) for each in ("", *needed.extras)]
    return {name for name, _ in seen} - {project["name"]}


if __name__ == "__main__":
    # Without its local label, such as +cpu, a pin accepts every build of that version.
    pins = [f"{name}=={Version(version(name)).public}\n" for name in sorted(dependencies())]
    (ROOT / "constraints.txt").write_text(HEADER + "".join(pins), encoding="utf-8")
