"""Compiles the native CPU kernels when Covey is installed from source, or a wheel is built."""

import os
import platform
import runpy
import subprocess
import sysconfig
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeKernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        root = Path(self.root).resolve()
        try:
            libraries = runpy.run_path(str(root / "src/covey/kernels/native/build.py"))["build_all"]()
        except (OSError, subprocess.CalledProcessError) as error:
            if os.environ.get("CIBUILDWHEEL"):  # a published wheel must have them
                raise
            self.app.display_warning(f"The native CPU kernels were not built, so Covey will use torch's ({error})")
            return
        if libraries:
            build_data["artifacts"] += [f"/{path.relative_to(root).as_posix()}" for path in libraries]
            # The libraries use nothing of Python's, so the wheel serves every version of it.
            build_data["tag"] = f"py3-none-{_platform()}"
            build_data["pure_python"] = False


def _platform() -> str:
    """Python on macOS may be built for two kinds of processor and an older system than the libraries are."""
    system = os.uname()
    if system.sysname == "Darwin":
        oldest = os.environ.get("MACOSX_DEPLOYMENT_TARGET") or platform.mac_ver()[0]
        return f"macosx_{oldest.split('.')[0]}_0_{system.machine}"
    return sysconfig.get_platform().replace("-", "_").replace(".", "_")
