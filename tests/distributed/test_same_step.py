"""On the same episodes, several processes take the step that one does."""

from functools import cache

import pytest
import torch
from distributed import steps
from distributed.launch import torchrun
from runs import assert_same_figures

from covey.utils.distributed import SINGLE_PROCESS, Ranks


@pytest.fixture(scope="module", params=[2, 3])
def outcomes(request, tmp_path_factory):
    """Each rank's."""
    folder = tmp_path_factory.mktemp("ranks")
    status, _, said = torchrun(request.param, steps.__file__, folder)
    assert status == 0, said
    return [torch.load(folder / f"{rank}.pt") for rank in range(request.param)]


@cache
def alone(name):
    return steps.outcome(steps.CASES[name], SINGLE_PROCESS)


@pytest.mark.parametrize("name", steps.CASES)
def test_weights_and_metrics_are_one_processs(outcomes, name):
    expected = alone(name)
    for actual in (outcome[name] for outcome in outcomes):
        for role, moved in expected["moved"].items():
            assert (moved.norm() > 1e-3) == (name != "nothing-to-learn")
            assert (actual["moved"][role] - moved).norm() <= 1e-4 * moved.norm()
        assert_same_figures(actual["metrics"], expected["metrics"])


@pytest.mark.parametrize("name", ["grpo-full", "base-too-large"])
def test_each_rank_holds_only_its_share(outcomes, name):
    held = [outcome[name]["held"] for outcome in outcomes]
    assert sum(held) == alone(name)["held"] and max(held) < 1.1 * sum(held) / len(held)


def test_a_frozen_base_that_fits_is_whole_on_each_rank(outcomes):
    base = alone("grpo-full")["held"]
    assert sum(outcome["grpo-lora"]["held"] - base for outcome in outcomes) == alone("grpo-lora")["held"] - base


def test_groups_are_shared_out_by_their_tokens():
    assert [Ranks(rank, 2).balanced_shard([10, 70, 30, 20, 15]) for rank in (0, 1)] == [[1], [0, 2, 3, 4]]
    assert [Ranks(rank, 3).balanced_shard([5]) for rank in range(3)] == [[0], [], []]
