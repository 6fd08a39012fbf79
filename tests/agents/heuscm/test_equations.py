import math
from collections import Counter
from itertools import permutations

import numpy as np
import pytest
import torch

from squall.agents.heuscm.fairness import (
    compute_class_advantages,
    compute_fair_credit,
    compute_fairness_weights,
    compute_paired_advantages,
)
from squall.agents.heuscm.plackett_luce import (
    compute_pick_log_probabilities,
    compute_rank_log_probabilities,
    sample_ranking,
)

LOGITS = torch.tensor([0.5, 0.3, 0.2]).log()


def test_pick_probability_is_softmax_over_remaining_classes():
    picks = compute_pick_log_probabilities(LOGITS, torch.tensor([1, 2, 0])).exp()
    assert picks.tolist() == pytest.approx([1, 0.3, 0.2 / 0.7])


def test_paired_advantage_sums_later_changes_of_the_lead_within_a_stage():
    leads, is_done = torch.tensor([[1.0], [3], [2], [5]]), torch.tensor([False, False, True, False])
    advantages = compute_paired_advantages(leads, is_done, discount=0.5)
    assert advantages.flatten().tolist() == [1 + 2 / 2 - 1 / 4, 2 - 1 / 2, -1, 5]


def test_rank_probability_multiplies_skips_and_pick():
    rank_terms = compute_rank_log_probabilities(LOGITS, torch.tensor([1, 2, 0])).exp()
    assert rank_terms.tolist() == pytest.approx([0.5 * 0.2 / 0.7, 0.3, 0.8 * 0.2 / 0.7])


def test_constant_credit_has_zero_expected_gradient():
    logits, rankings = LOGITS.clone().requires_grad_(), torch.tensor([*permutations(range(3))])
    probabilities = (
        compute_pick_log_probabilities(LOGITS.expand(6, 3), rankings).sum(1, keepdim=True).exp()
    )
    rank_terms = compute_rank_log_probabilities(logits.expand(6, 3), rankings)
    (probabilities * rank_terms * torch.tensor([5.0, -1, 2])).sum().backward()
    assert logits.grad.abs().max() < 1e-5


def test_unit_area_credit_is_parallel_to_true_gradient():
    rng, rankings = torch.Generator().manual_seed(0), torch.tensor([*permutations(range(6))])
    logits = torch.randn(6, generator=rng).requires_grad_()
    expanded = logits.expand(len(rankings), 6)
    probabilities = compute_pick_log_probabilities(expanded, rankings).sum(1).exp()
    total = (rankings.argsort(1) < 3).float() @ torch.randn(6, generator=rng)
    (true_gradient,) = torch.autograd.grad(probabilities @ total, logits)
    rank_terms = compute_rank_log_probabilities(expanded, rankings).sum(1)
    (estimate,) = torch.autograd.grad((probabilities.detach() * total) @ rank_terms, logits)
    assert torch.cosine_similarity(true_gradient, estimate, 0) > 0.99
    assert 1.2 < estimate.norm() / true_gradient.norm() < 1.5


def test_sample_frequencies_match_probabilities():
    samples = sample_ranking(np.tile(LOGITS, (20_000, 1)), np.random.default_rng(0))
    counts = Counter(map(tuple, samples))
    assert len(counts) == 6
    for ranking, count in counts.items():
        expected = compute_pick_log_probabilities(LOGITS, torch.tensor(ranking)).sum().exp().item()
        assert count / len(samples) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("alpha", "weights"), [(0, [1, 1]), (1, [1.6, 0.4]), (2, [32 / 17, 2 / 17])]
)
def test_fairness_weights_match_reference_values(alpha, weights):
    assert compute_fairness_weights(torch.tensor([0.2, 0.8]), alpha).tolist() == pytest.approx(
        weights
    )


@pytest.mark.parametrize("alpha", [0, 1, 4, 1000])
def test_zero_values_give_finite_weights(alpha):
    weights = compute_fairness_weights(torch.tensor([0.0, 1e-9, 0.5]), alpha)
    assert weights.sum().item() == pytest.approx(3)


def test_advantages_stop_at_stage_boundary():
    rewards, values, next_values = torch.tensor(
        [[0.4, 0.6, 0.2], [0.3, 0.5, 0.1], [0.5, 0.1, 0.4]]
    )[..., None]
    terminated = torch.tensor([False, True, False])
    advantages = compute_class_advantages(
        rewards, values, next_values, terminated, gamma=0.5, gae_lambda=0.4
    )
    # δ = 0.2 + 0.25 − 0.3, then 0.6 − 0.5, then 0.1 + 0.2 − 0.1.
    assert advantages.flatten().tolist() == pytest.approx([0.15 + 0.2 * 0.1, 0.1, 0.2])


def test_credit_is_centred_weighted_and_normalised():
    advantages, values = torch.tensor([[3.0, 1], [1, 3]]), torch.tensor([[0.2, 0.8]] * 2)
    credit = compute_fair_credit(advantages, values, areas=torch.tensor([0, 0.5]), alpha=1)
    second_credit = -0.4 + 0.5 * 1.6
    rms = math.sqrt((1.6**2 + second_credit**2) / 2)
    assert (credit * rms).flatten().tolist() == pytest.approx(
        [1.6, second_credit, -1.6, -second_credit]
    )
