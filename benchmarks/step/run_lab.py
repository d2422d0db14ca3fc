"""Runs `covey train` on a lab model once per turn, from the start of the command to its end."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from turn_taking import Turns

import covey


def main() -> None:
    with Turns(version=covey.__version__) as turns:
        while True:
            with tempfile.TemporaryDirectory() as folder:
                out, started = Path(folder, "run"), time.perf_counter()
                command = [sys.executable, "-m", "covey", "train", *turns.job["arguments"], "--out", out]
                subprocess.run(command, stdin=subprocess.DEVNULL, check=True)
                seconds = time.perf_counter() - started
                steps = sum(line["time/step"] for line in covey.load_run(out).metrics)
            turns.report(command=seconds, steps=steps)


if __name__ == "__main__":
    main()
