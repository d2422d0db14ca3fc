"""The least-squares head, against NumPy's solver on the tokens themselves."""

import numpy as np
import pytest
import torch

from covey.model.value_head import LeastSquaresHead, moments_of, ridge_fits


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def fit(head, features, targets):
    head.fit(moments_of(features, targets, torch.ones_like(targets)))


@pytest.mark.parametrize("penalty", [1e-3, 10])
def test_a_fit_is_weighted_ridge_regression_even_with_a_huge_feature(penalty):
    features, weights = normal(50, 3) * torch.tensor([1, 0.1, 2]) + torch.tensor([0, 5, 1000]), normal(50, seed=1).abs()
    targets = features[:, 2] - 1000 + normal(50, seed=2)
    x, y, w = (each.double().numpy() for each in (features, targets, weights))
    std = np.sqrt(np.cov(x.T, aweights=w, ddof=0).diagonal()).clip(min=np.sqrt(1e-6 * np.average(x**2, 0, w).mean()))
    rows = np.vstack([np.c_[x, np.ones(50)] * np.sqrt(w)[:, None], np.c_[np.diag(std), np.zeros(3)] * np.sqrt(penalty)])
    expected = np.linalg.lstsq(rows, np.r_[y * np.sqrt(w), np.zeros(3)], rcond=None)[0]
    moments = sum(moments_of(features[part], targets[part], weights[part]) for part in (slice(20), slice(20, None)))
    assert ridge_fits(moments, torch.tensor([penalty]).double())[0].tolist() == pytest.approx(expected, rel=1e-3)


def test_a_token_is_read_with_the_start_of_its_reply_and_a_wide_state_is_narrowed():
    states = torch.arange(5.0)[:, None]
    assert LeastSquaresHead(1).features(states, [3, 0, 2]).tolist() == [[0, 0], [1, 0], [2, 0], [3, 3], [4, 3]]
    head = LeastSquaresHead(1025)
    wide = head.features(states.expand(5, 1025), [5])
    assert wide[1].tolist() == [3] * 341 + [2] + [0] * 342 and not head(wide).any()


@pytest.mark.parametrize(("signal", "least"), [(0, -0.05), (3, 0.8)])
def test_it_learns_a_signal_in_a_few_steps_and_does_not_learn_noise(signal, least):
    """There are only 2.5 times as many tokens as features, so plain least squares would explain −0.67 of noise."""

    def step(seed, tokens):
        features = normal(tokens, 80, seed=seed)
        return features, 7 + signal * features[:, 0] + normal(tokens, seed=100 + seed)

    head = LeastSquaresHead(40)
    for seed in range(10):
        fit(head, *step(seed, 20))
    features, targets = step(10, 5000)
    assert 1 - (targets - head(features)).square().mean() / targets.var() > least


def test_it_follows_returns_that_change():
    head, features = LeastSquaresHead(1), normal(20, 2)
    for sign in [1] * 60 + [-1] * 60:
        fit(head, features, sign * features[:, 0])
    assert head(torch.tensor([[1.0, 0]])).item() < -0.8


def test_constant_features_give_the_mean_and_an_empty_or_infinite_step_changes_nothing():
    head = LeastSquaresHead(1)
    for features in (torch.zeros(2, 2), torch.zeros(2, 2)):
        fit(head, features, torch.tensor([1.0, 4]))
    head.fit(head.no_moments())
    fit(head, features, torch.tensor([1, torch.inf]))
    assert head(features).tolist() == pytest.approx([2.5, 2.5])
