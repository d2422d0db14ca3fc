"""Check the native CPU kernels in the ways that are too slow for the usual tests. It runs on x86-64 Linux.

    .venv/bin/python scripts/check_kernels.py [sanitizers] [avx512] [neon]

`sanitizers` runs the kernels' tests under AddressSanitizer and UndefinedBehaviorSanitizer. `avx512` runs them with
AVX-512's vector width and its bfloat16 dot product emulated, for a processor that lacks those. `neon` cross-compiles
the kernels and compares their results under qemu with AVX2's. It needs Debian's g++-aarch64-linux-gnu and qemu-user.
"""

import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from covey.kernels.native import build

TESTS = Path(__file__).parents[1] / "tests/kernels"


def run_tests(folder: Path, flags: list[str], **environment: str) -> None:
    library = build.build("avx2", folder, flags)
    command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", *TESTS.glob("test_native*.py")]
    subprocess.run(command, env=os.environ | environment | {"COVEY_TEST_LIBRARY": str(library)}, check=True)


def sanitizers(folder: Path) -> None:
    # Loaded first, the sanitiser also guards torch's tensors. It needs the C++ library beside it to pass exceptions on.
    runtimes = [output_of("c++", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")]
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    run_tests(folder, flags, LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS="detect_leaks=0")


def avx512(folder: Path) -> None:
    run_tests(folder, ["-DEMULATE_AVX512", "-DEMULATE_BFLOAT16_DOT", "-Wno-psabi"])


def neon(folder: Path) -> None:
    expected = results(folder, ["c++", "-mavx2", "-mfma"])
    actual = results(folder, ["aarch64-linux-gnu-g++", "-static"], "qemu-aarch64")
    for name, values in expected.items():
        # A sum that differs in its last bit may round to another bfloat16.
        tolerance = 2**-7 if "bfloat16" in name else 2e-5
        np.testing.assert_allclose(actual[name], values, rtol=tolerance, atol=tolerance, equal_nan=False, err_msg=name)
        print(f"{name}: {len(values)} values differ by at most {np.abs(np.subtract(actual[name], values)).max():.1e}")


def results(folder: Path, compiler: list[str], *emulator: str) -> dict[str, list[float]]:
    source, program = folder / "results.cpp", folder / "results"
    source.write_text(build.translation_unit() + (TESTS / "results.cpp").read_text())
    subprocess.run([*compiler, *build.FLAGS, f"-I{build.SOURCES}", "-pthread", source, "-o", program], check=True)
    found = defaultdict(list)
    for name, value in map(str.split, output_of(*emulator, str(program)).splitlines()):
        found[name].append(float(value))
    return found


def output_of(*command: str) -> str:
    return subprocess.check_output(command, text=True)


if __name__ == "__main__":
    checks = {check.__name__: check for check in (sanitizers, avx512, neon)}
    if not set(sys.argv[1:]) <= set(checks):
        sys.exit(__doc__)
    for name in sys.argv[1:] or checks:
        with tempfile.TemporaryDirectory() as folder:
            checks[name](Path(folder))
        print(f"{name}: passed")
