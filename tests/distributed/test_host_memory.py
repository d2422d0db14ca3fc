"""Before sharding, a rank holds no private copy of the model's weights."""

import pytest
import tiny
import torch

from covey.model.config import ModelConfig
from covey.model.copies import sampling_copy
from covey.model.critic import Critic
from covey.model.info import read_model_info
from covey.model.support import open_policy


def opened(folder, staged=True, **settings):
    config = ModelConfig(name=str(folder), device="cpu", precision="float32", **settings)
    return open_policy(config, read_model_info(config), 0, staged=staged)[0]


def storages(weights):
    return {weight.data_ptr() for weight in weights}


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_a_float32_run_widens_its_checkpoint_late_and_to_the_same_values(tmp_path, architecture):
    tiny.save(tmp_path, architecture, dtype=torch.bfloat16)
    staged, whole = opened(tmp_path), opened(tmp_path, staged=False)
    if architecture == "llama":  # Gemma's embedding scale is computed in the type that it is loaded in
        assert {weight.dtype for weight in staged.parameters()} == {torch.bfloat16}
    late = sampling_copy(staged)
    torch.testing.assert_close(late.state_dict(), whole.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(dict(late.named_buffers()), dict(whole.named_buffers()), rtol=0, atol=0)


@pytest.mark.parametrize(("policy_rank", "critic_rank"), [(0, None), (2, None), (2, 0), (0, 2), (2, 4)])
def test_a_critic_views_the_policys_weights_until_it_is_sharded(tiny_model, policy_rank, critic_rank):
    policy = opened(tiny_model, lora_rank=policy_rank)
    trained = list(policy.trained())
    critic = Critic(policy, critic_rank)
    assert storages(w for name, w in critic.body.named_parameters() if "lora_" not in name) <= storages(
        policy.parameters()
    )
    assert list(policy.trained()) == trained
    copied = Critic(opened(tiny_model, staged=False, lora_rank=policy_rank), critic_rank)
    torch.testing.assert_close(critic.trained(), copied.trained(), rtol=0, atol=0)


def test_a_critic_merges_a_trained_adapter_into_its_own_copy(tiny_model):
    staged, whole = (opened(tiny_model, staged, lora_rank=2) for staged in (True, False))
    for weight in (*staged.trained().values(), *whole.trained().values()):
        weight.data += 0.1
    torch.testing.assert_close(Critic(staged, 0).trained(), Critic(whole, 0).trained(), rtol=0, atol=0)
    torch.testing.assert_close(staged.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_the_sampler_shares_a_frozen_base_with_the_policy(tmp_path):
    tiny.save(tmp_path, dtype=torch.bfloat16)
    policy = opened(tmp_path, lora_rank=2)
    sampler = sampling_copy(policy)
    assert storages(w for w in policy.parameters() if not w.requires_grad) <= storages(sampler.parameters())
