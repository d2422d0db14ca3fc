"""Starting processes with torchrun, on this machine."""

import os
import subprocess
import sys
from pathlib import Path

import psutil

PATIENCE = 600  # seconds, after which the ranks are taken to hang


def torchrun(processes, *arguments, restarts=0):
    """Returns the exit status, stdout and stderr."""
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    job = subprocess.Popen(
        [*launcher, f"--nproc-per-node={processes}", f"--max-restarts={restarts}", *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        out, said = job.communicate(timeout=PATIENCE)
    except subprocess.TimeoutExpired:
        for process in [*psutil.Process(job.pid).children(recursive=True), job]:
            process.kill()
        raise
    return job.returncode, out, said
