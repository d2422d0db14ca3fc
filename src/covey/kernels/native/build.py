"""Compiles the native kernels, once per instruction set. It needs only the standard library, as installing runs it.

A library's name holds a digest of its sources and flags, so one that was built from other sources is never loaded.
"""

import hashlib
import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path(__file__).parent
SOURCES = FOLDER / "csrc"

_AVX2 = ("avx2", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_X86 = {"avx512_bf16": (*_AVX512, "avx512bf16"), "avx512": _AVX512, "avx2": _AVX2}
_BY_MACHINE: dict[str, dict[str, tuple[str, ...]]] = {"x86_64": _X86, "aarch64": {"neon": ()}, "arm64": {"neon": ()}}
INSTRUCTION_SETS = _BY_MACHINE.get(platform.machine(), {})
"""Those of this kind of processor, fastest first, each with the extensions that it needs."""

FLAGS = (
    *("-std=c++17", "-O2", "-ffp-contract=fast", "-fno-math-errno", "-fno-exceptions", "-fno-rtti"),
    *("-fPIC", "-fvisibility=hidden", "-Wall"),
)


def library_path(instruction_set: str, folder: Path = FOLDER) -> Path:
    """Return where the library of the present sources is, if it has been built."""
    digest = hashlib.sha256(repr((FLAGS, INSTRUCTION_SETS.get(instruction_set))).encode())
    for path in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")]):
        digest.update(path.read_bytes())
    return folder / f"{instruction_set}-{digest.hexdigest()[:16]}.so"


def translation_unit() -> str:
    """Return a source that includes all others, so that the headers and their templates are compiled only once."""
    return "".join(f'#include "{source.name}"\n' for source in sorted(SOURCES.glob("*.cpp")))


def build(instruction_set: str, folder: Path = FOLDER, extra_flags: Sequence[str] = ()) -> Path:
    """Compile a library with `$CXX`, unless it is up to date, and delete those of older sources."""
    path = library_path(instruction_set, folder)
    if not path.exists():
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        extensions = [f"-m{name}" for name in INSTRUCTION_SETS[instruction_set]]
        unfinished = path.with_suffix(f".{os.getpid()}.tmp")
        command = [*compiler, *FLAGS, *extensions, *extra_flags, f"-I{SOURCES}", "-shared", "-o", str(unfinished)]
        subprocess.run([*command, "-x", "c++", "-"], input=translation_unit(), text=True, check=True)
        unfinished.replace(path)
    for stale in set(folder.glob(f"{instruction_set}-*.so")) - {path}:
        stale.unlink()
    return path


def build_all(instruction_sets: Sequence[str] = tuple(INSTRUCTION_SETS)) -> list[Path]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(build, instruction_sets))


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(INSTRUCTION_SETS):
        sys.exit(f"unknown instruction set {min(unknown)}; choose from {', '.join(INSTRUCTION_SETS)}")
    print(*build_all(sys.argv[1:] or tuple(INSTRUCTION_SETS)), sep="\n")
