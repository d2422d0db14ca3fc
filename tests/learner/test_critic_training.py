"""The critic and PPO's step on episodes of several turns, against plain transformers one turn at a time."""

import random
from itertools import chain

import pytest
import tiny
import torch
from episodes import group, of_lengths, turn

import covey
from covey.learner import learner as learner_module
from covey.learner import microbatch as passes
from covey.learner.config import CriticConfig, TrainConfig
from covey.learner.learner import Learner
from covey.model.adapters import add_adapter
from covey.model.config import ModelConfig
from covey.model.critic import Critic
from covey.model.support import as_policy
from covey.training.loop import learn

RATE, CRITIC_RATE = 0.01, 0.02
HEAD = 0.1 * torch.randn(32, generator=torch.Generator().manual_seed(0))


def played(rng, model, prompt, rewrites):
    """With `rewrites`, the history keeps only the end of each response, as a template that drops thinking does."""
    turns = []
    for _ in range(rng.randint(1 + rewrites, 3)):
        response = rng.choices(range(4, 40), k=rng.randint(2 if rewrites else 1, 5))
        turns.append(turn(prompt, response, tiny.logprobs(model, prompt, response)[0].tolist()))
        prompt = [*prompt, *(response[-1:] if rewrites else response), *rng.choices(range(4, 40), k=3)]
    return tuple(turns)


def sampled_groups(*all_rewards):
    rng, model = random.Random(0), tiny.model()
    return [
        group(rewards, [played(rng, model, [0, 7, 8, 9 + g], k == 1) for k in range(len(rewards))])
        for g, rewards in enumerate(all_rewards)
    ]


GROUPS = sampled_groups([1, 0, 0.5], [1, 1, 1])
TURNS = [each for g in GROUPS for episode in g.episodes for each in episode.turns]


def plain_values(model, head, bias, turns):
    states = (
        model.base_model(torch.tensor([t.prompt_ids + t.response_ids])).last_hidden_state[0, len(t.prompt_ids) - 1 : -1]
        for t in turns
    )
    return torch.cat(list(states)) @ head + bias


def flat(weights):
    return torch.cat([weight.detach().to_dense().flatten() for weight in weights])


def critic_weights(trained):
    critic = trained.critic.model
    return flat([*critic.body.parameters(), *critic.parameters(recurse=False)])


def learner(algorithm="ppo", fast=True, seed=0, critic=None, head=HEAD, **train):
    algorithm = covey.preset(algorithm) if isinstance(algorithm, str) else algorithm
    config = TrainConfig(**{"optimizer": "sgd", "learning_rate": RATE, "max_grad_norm": 0} | train)
    critic = CriticConfig(**{"head": "gradient", "learning_rate": CRITIC_RATE} | (critic or {}))
    made = Learner(as_policy(tiny.model(), fast)[0], algorithm, config, 1.0, 12, critic, seed)
    if critic.head == "gradient":
        made.critic.model.weight.data += head
    return made


def assert_same_move(actual, expected, start):
    assert (expected - start).norm() > 1e-4
    assert (actual - expected).norm() < 1e-3 * (expected - start).norm()


@pytest.mark.parametrize(
    ("architecture", "fast"), [*((name, True) for name in tiny.FAST | tiny.PLAIN), ("llama", False)]
)
def test_values_and_gradients_are_those_of_plain_transformers(architecture, fast):
    critic, oracle = Critic(as_policy(tiny.model(architecture), fast)[0]), tiny.model(architecture)
    assert not critic(TURNS[:1]).values.any()
    critic.weight.data += HEAD
    values, expected = critic(TURNS).values, plain_values(oracle, HEAD, 0, TURNS)
    torch.testing.assert_close(values, expected, atol=1e-5, rtol=1e-4)
    (values.square().sum() + expected.square().sum()).backward()
    ours, theirs = (flat(w.grad for w in body.parameters()) for body in (critic.body, oracle.base_model))
    assert_same_move(ours, theirs, 0)


def test_the_fast_path_computes_a_history_once():
    critic, fed = Critic(as_policy(tiny.model(), True)[0]), []
    critic.body.embed_tokens.register_forward_hook(lambda _, inputs, __: fed.append(inputs[0].numel()))
    critic([turn(range(4, end), [end, end + 1]) for end in (10, 20, 30)])
    assert fed == [31 - 4]


@pytest.mark.parametrize(("policy_rank", "rank"), [(0, None), (0, 2), (4, None), (4, 0), (4, 2)])
def test_the_critic_starts_as_the_policy_and_trains_its_own_weights(policy_rank, rank):
    def model():
        if not policy_rank:
            return tiny.model()
        adapted = add_adapter(tiny.model(), ModelConfig(lora_rank=policy_rank)).eval()
        for name, weight in adapted.named_parameters():
            weight.data += 0.05 * ("lora_B" in name)
        return adapted

    policy, oracle = as_policy(model(), True)[0], as_policy(model(), False)[0].causal_lm
    before, critic = flat(policy.parameters()), Critic(policy, rank)
    critic.weight.data += HEAD
    torch.testing.assert_close(critic(TURNS).values, plain_values(oracle, HEAD, 0, TURNS), atol=1e-5, rtol=1e-4)
    critic(TURNS).values.sum().backward()
    for weight in critic.trained().values():
        weight.data -= weight.grad.to_dense()
    assert flat(policy.parameters()).equal(before)
    ranks = {len(weight) for name, weight in critic.trained().items() if "lora_A" in name}
    assert ranks == {policy_rank if rank is None else rank} - {0}
    shares_the_base = policy_rank and rank is None
    assert critic.own_bytes == 4 * len(flat(critic.trained().values() if shares_the_base else critic.parameters()))


def descend(weights, loss, rate):
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
        weight.data -= rate * gradient


def by_the_book(clip, gamma, lam):
    """Two epochs of PPO. Returns the policy's weights, the critic's, and the first values."""
    policy, body, head, bias = (
        tiny.model(),
        tiny.model(),
        HEAD.clone().requires_grad_(),
        torch.zeros(1).requires_grad_(),
    )
    critic = [*body.base_model.parameters(), head, bias]
    old, raw = plain_values(body, head, bias, TURNS).detach(), []
    episodes = [episode for g in GROUPS for episode in g.episodes]
    for episode, values in zip(episodes, old.split([e.length for e in episodes]), strict=True):
        deltas = torch.cat([gamma * values[1:], torch.tensor([episode.rewards["r"]])]) - values
        raw += [sum((gamma * lam) ** i * d for i, d in enumerate(deltas[t:])) for t in range(len(deltas))]
    raw = torch.stack(raw)
    targets, advantages = raw + old, (raw - raw.mean()) / raw.std()
    for _ in range(2):
        logprobs = torch.cat([tiny.logprobs(policy, t.prompt_ids, t.response_ids)[0] for t in TURNS])
        ratio = (logprobs - torch.tensor([p for t in TURNS for p in t.logprobs])).exp()
        loss = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        descend(list(policy.parameters()), loss, RATE)
        values = plain_values(body, head, bias, TURNS)
        held = old + (values - old).clamp(-clip, clip)
        descend(critic, torch.maximum((values - targets) ** 2, (held - targets) ** 2).mean() / 2, CRITIC_RATE)
    return flat(policy.parameters()), flat(critic), old


@pytest.mark.parametrize(("clip", "gamma", "lam"), [(None, 1, 1), (0.05, 0.9, 0.8)])
def test_a_ppo_step_is_the_textbooks_at_any_micro_batch_size_and_on_either_path(clip, gamma, lam):
    policy, critic, values = by_the_book(clip or 1e3, gamma, lam)
    algorithm = covey.preset("ppo", advantage={"gamma": gamma, "lam": lam})
    for settings in ({}, {"micro_batch_tokens": 1}, {"micro_batch_tokens": 60, "fast": False}):
        trained = learner(algorithm, critic={"value_clip": clip}, epochs=2, **settings)
        starts = flat(trained.policy.parameters()), critic_weights(trained)
        assert all_values(learn(trained, GROUPS, 1)).tolist() == pytest.approx(values.tolist(), abs=1e-5)
        assert_same_move(flat(trained.policy.parameters()), policy, starts[0])
        assert_same_move(critic_weights(trained), critic, starts[1])


def all_values(learned):
    return torch.tensor([v for episode in chain(*learned.values) for each in episode for v in each])


def after_a_step(*arguments, groups=GROUPS, step=1, **settings):
    trained = learner(*arguments, **settings)
    learned = learn(trained, groups, step)
    return flat(trained.policy.parameters()), critic_weights(trained), learned


def test_a_forced_gate_trains_as_ppo_or_the_mean_baseline_and_the_critic_learns_alike():
    ppo = after_a_step(covey.preset("ppo", advantage={"whiten": False}))
    opened, shut = (after_a_step(covey.preset("evpo", advantage={"gate": gate})) for gate in ("open", "shut"))
    assert opened[0].equal(ppo[0])
    assert opened[1].equal(ppo[1]) and shut[1].equal(ppo[1])  # also from the group that gives the policy nothing
    assert (opened[2].gates, shut[2].gates, ppo[2].gates) == ([True, True], [False, False], None)
    algorithm = covey.preset("dr-grpo", objective={"aggregation": "token-mean"})
    config = TrainConfig(optimizer="sgd", learning_rate=RATE, max_grad_norm=0)
    plain = Learner(as_policy(tiny.model(), True)[0], algorithm, config, 1.0, 12)
    learn(plain, GROUPS, 1)
    assert plain.critic is None
    assert shut[0].equal(flat(plain.policy.parameters()))


def test_noise_reaches_the_advantages_and_not_the_critic():
    algorithm = covey.preset("evpo", advantage={"lam": 0.5, "gate": "open"})

    def noisy(step, seed=0):
        critic = {"noise": 0.3, "noise_from_step": 2, "value_clip": 0.05}
        return after_a_step(algorithm, critic=critic, step=step, seed=seed, epochs=2)

    early, first, again, later, other = noisy(1), noisy(2), noisy(2), noisy(3), noisy(2, seed=1)
    assert early[0].equal(after_a_step(algorithm, epochs=2)[0])
    assert first[1].equal(early[1])
    assert first[0].equal(again[0])
    assert not any(first[0].equal(each[0]) for each in (early, later, other))
    assert (all_values(first[2]) - all_values(early[2])).std() == pytest.approx(0.3, rel=0.3)
    assert first[2].metrics["critic/variance"] != early[2].metrics["critic/variance"]


def test_only_the_critic_trains_while_it_warms_up():
    start, usual = flat(tiny.model().parameters()), after_a_step()
    policy, critic, learned = after_a_step(critic={"warmup_steps": 2}, step=2)
    assert policy.equal(start) and critic.equal(usual[1])
    assert [learned.metrics[name] for name in ("critic/warmup", "learning_rate", "grad_norm")] == [1, 0, None]
    assert after_a_step(critic={"warmup_steps": 2}, step=3)[0].equal(usual[0])


def test_the_gate_opens_once_the_critic_has_learnt():
    groups = [group([1, 0], [turn([0, 7], [first, 5, 5]) for first in (10, 11)])]
    trained = learner("evpo", head=0, critic={"optimizer": "adamw", "learning_rate": 3e-3}, learning_rate=0)
    steps = [learn(trained, groups, step).metrics for step in range(1, 31)]
    assert (steps[0]["critic/gate"], steps[0]["critic/explained_variance"], steps[0]["critic/loss"]) == (0, 0, 0.125)
    assert steps[-1]["critic/gate"] == 1
    assert 0.6 < steps[-1]["critic/explained_variance"] <= 2 / 3  # a first token's value cannot know that token


FITTED = {"head": "least-squares"}


def test_the_default_head_learns_in_two_steps_what_the_tokens_tell():
    groups = [group([1, 0], [turn([0, 7], [first, 5, 5]) for first in (10, 11)])]
    config = TrainConfig(learning_rate=1e-5)
    trained = Learner(as_policy(tiny.model(), True)[0], covey.preset("evpo"), config, 1.0, 12)
    steps = [learn(trained, groups, step) for step in (1, 2, 3)]
    assert all_values(steps[2]).tolist() == pytest.approx([0.5, 1, 1, 0.5, 0, 0], abs=0.01)
    assert steps[2].gates == [True] and steps[1].metrics["critic/grad_norm"]


@pytest.mark.parametrize("settings", [{}, {"micro_batch_tokens": 1, "epochs": 2, "fast": False}])
def test_the_head_is_fitted_to_each_graded_token_once_as_it_was_before_the_update(settings):
    groups = sampled_groups([1, None, 0.5], [1, 0, 1])
    trained, rows = learner(critic=FITTED, **settings), []
    learn(trained, groups, 1)
    for episode in (episode for g in groups for episode in g.episodes if episode.rewards["r"] is not None):
        for each in episode.turns:
            states = plain_values(tiny.model(), torch.eye(32), 0, [each]).tolist()
            rows += [[*state, *states[0], 1, episode.rewards["r"]] for state in states]
    rows = torch.tensor(rows).double()
    moments = trained.critic.model.fitted_head.state()["moments"]
    torch.testing.assert_close(moments, rows.T @ rows / len(rows), atol=1e-4, rtol=1e-4)


def test_a_pass_that_is_repeated_counts_once_in_the_heads_fit(monkeypatch):
    monkeypatch.setattr(passes, "reclaim_memory", lambda: None)
    (disturbed, calm), failures = (learner(critic=FITTED, updates=2) for _ in range(2)), [MemoryError]

    def fail_once(_):
        if failures:
            raise failures.pop()

    def hook(_, __, output):
        if output.requires_grad:
            output.register_hook(fail_once)

    disturbed.critic.model.body.layers[0].register_forward_hook(hook)
    assert "redone" in learn(disturbed, GROUPS, 1).warnings[0] and not learn(calm, GROUPS, 1).warnings
    moments = (each.critic.model.fitted_head.state()["moments"] for each in (disturbed, calm))
    torch.testing.assert_close(*moments, atol=1e-4, rtol=1e-4)


def test_a_new_critic_starts_from_the_first_mean_return_and_a_trained_one_is_left_alone():
    trained = learner(head=0)
    learn(trained, [group([None, None])], 1)
    assert not all_values(learn(trained, [group([5, 1], of_lengths(3, 1))], 2)).any()
    assert trained.critic.model.bias.item() == pytest.approx((3 * 5 + 1) / 4)
    learn(trained, [group([-9, -9], of_lengths(3, 1))], 3)
    assert trained.critic.model.bias.item() == pytest.approx(4 + CRITIC_RATE * (-9 - 4), abs=0.05)


def test_a_part_of_ones_own_gets_a_critic_that_learns_the_total_reward():
    def own(batch):
        return batch.total[..., None] - batch.values

    own.needs = ("values",)
    theirs = after_a_step(covey.preset("ppo", advantage=own))
    ours = after_a_step(covey.preset("ppo", advantage={"whiten": False}))
    torch.testing.assert_close(theirs[:2], ours[:2])
    assert theirs[2].metrics == pytest.approx(ours[2].metrics, abs=1e-6)


@pytest.mark.parametrize("fast", [True, False])
def test_what_is_ungraded_empty_or_masked_does_not_train_the_critic(fast):
    [empty], kept = of_lengths(0), [episode.turns for episode in GROUPS[0].episodes]
    crowded = [(*kept[0], empty), kept[1], kept[2], TURNS[0], empty, turn(truncated=True)]
    algorithm = covey.preset("evpo", mask_truncated=True)
    _, critic, learned = after_a_step(algorithm, fast, groups=[group([1, 0, 0.5, None, None, 9], crowded)])
    assert critic.equal(after_a_step(algorithm, fast, groups=GROUPS[:1])[1])
    assert learned.values[0][3:] == [None] * 3
    assert learned.values[0][0][-1] == []


@pytest.mark.parametrize("name", ["ppo", "evpo"])
@pytest.mark.parametrize("groups", [[], [group([None, None], of_lengths(0, 0))], [group([None, None])]])
def test_a_step_with_nothing_to_learn_from_logs_nulls(name, groups):
    _, critic, learned = after_a_step(name, groups=groups)
    assert critic.equal(critic_weights(learner(name)))
    logged = {key: value for key, value in learned.metrics.items() if key.startswith("critic/")}
    assert logged.keys() == {key for key in after_a_step(name)[2].metrics if key.startswith("critic/")}
    assert {key for key, value in logged.items() if value is not None} <= {"critic/warmup", "critic/held_out_cases"}


@pytest.mark.parametrize("calls", [{0}, {1, 3}])
def test_a_critic_that_runs_out_of_memory_ends_where_one_that_does_not_does(monkeypatch, calls):
    """Pass 0 reads the values. The second failure comes after a micro-batch has added its gradient."""
    monkeypatch.setattr(passes, "reclaim_memory", lambda: None)
    disturbed, seen = learner(), []

    def fail(*_):
        raise MemoryError

    def hook(_, __, output):
        seen.append(len(seen))
        if seen[-1] in calls:
            output.register_hook(fail) if output.requires_grad else fail()

    disturbed.critic.model.body.layers[0].register_forward_hook(hook)
    start = critic_weights(disturbed)
    assert "redone" in learn(disturbed, GROUPS, 1).warnings[0]
    assert calls <= set(seen)
    assert_same_move(critic_weights(disturbed), after_a_step()[1], start)


def test_a_critic_leaves_less_room_for_micro_batches(monkeypatch):
    monkeypatch.setattr(learner_module, "free_memory_after_loading", lambda *_: 2**21)
    sizes = [learner(critic={"optimizer": name}).budget.size.tokens for name in ("adamw", "sgd")]
    without = Learner(as_policy(tiny.model(), True)[0], covey.preset("grpo"), TrainConfig(optimizer="sgd"), 1.0, 12)
    assert sizes[0] < sizes[1] < without.budget.size.tokens


def test_a_critics_update_that_is_not_finite_is_refused():
    trained = learner("evpo", head=1e30)
    start = critic_weights(trained)
    metrics = learn(trained, GROUPS, 1).metrics
    assert (metrics["refused_updates"], metrics["critic/gate"], metrics["critic/loss"]) == (1, 0, None)
    assert critic_weights(trained).equal(start)
