"""Runs that stop early, branch and resume. Run by torchrun, on a folder that the test has prepared."""

import sys
from contextlib import suppress
from pathlib import Path

import runs

import covey
from covey.utils.distributed import ranks_from_env

GIVEN = {"data": runs.ROWS, "test": runs.TEST_ROWS[:2], "rewards": [{"name": runs.digits, "in_process": True}]}


def on_rank_1(error, step):
    def callback(line):
        if ranks_from_env().rank == 1 and line["step"] == step:
            raise error

    return callback


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    train = {"steps": 12, "patience": 3, "learning_rate": 1e-3, "save_every": 0}
    settings = runs.config(str(folder / "start"), train=train, eval={"every": 1, "samples": 2})
    covey.train(settings, out=folder / "whole", **GIVEN)
    with suppress(KeyError, covey.RunError):
        covey.train(settings, out=folder / "parts", on_step=on_rank_1(KeyError, 1), **GIVEN)
    stopped = covey.train(settings, out=folder / "parts", resume=True, on_eval=on_rank_1(covey.Stop, 2), **GIVEN)
    assert stopped.info["stopped_early"] == {"step": 2, "reason": "callback"}
    covey.train({"train": {"steps": 3}}, start_from=stopped, out=folder / "branch", **GIVEN)
    covey.train(settings, out=folder / "parts", resume=True, **GIVEN)
