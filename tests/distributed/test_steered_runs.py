"""Early stopping, callbacks and branches with two processes."""

import pytest
import tiny
from distributed import steered_runs
from distributed.launch import torchrun
from runs import assert_same_run, untimed

import covey


@pytest.mark.slow
def test_callbacks_on_one_rank_and_resumes_change_neither_the_best_step_nor_the_last(tmp_path):
    tiny.save(tmp_path / "start")
    status, _, said = torchrun(2, steered_runs.__file__, tmp_path)
    assert status == 0, said
    whole, parts, branch = (covey.load_run(tmp_path / name) for name in ("whole", "parts", "branch"))
    assert whole.info["stopped_early"] == {"step": whole.best_step + 3, "reason": "patience"}
    assert_same_run(parts, whole)
    assert parts.best_step == whole.best_step in parts.checkpoints
    assert untimed(branch.metrics) == untimed(whole.metrics[:3])
