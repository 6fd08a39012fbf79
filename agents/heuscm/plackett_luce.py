"""The Plackett-Luce distribution: sampling classes without replacement from a softmax."""

import numpy as np
from torch import Tensor

# Keeps log(1 − p) finite in float32.
_MAX_PROBABILITY = 1 - 1e-6


def sample_ranking(logits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample a ranking by sorting the Gumbel-perturbed `logits` (..., C)."""
    return (-(logits + rng.gumbel(size=logits.shape))).argsort(-1)


def compute_pick_log_probabilities(logits: Tensor, ranking: Tensor) -> Tensor:
    """Return log p(class is picked | earlier picks) by class id (..., C).

    Their sum is the log-probability of `ranking`.
    """
    sorted_logits, normalizers = _sort_logits(logits, ranking)
    return logits.scatter(-1, ranking, sorted_logits - normalizers)


def compute_rank_log_probabilities(logits: Tensor, ranking: Tensor) -> Tensor:
    """Return log p(class is skipped at earlier ranks and picked at its rank) by class id (..., C).

    Its expected gradient is zero, so a credit that is independent of `ranking` adds no bias.
    """
    sorted_logits, normalizers = _sort_logits(logits, ranking)
    # Rows are the classes in ranked order; columns are the earlier picks.
    probabilities = (sorted_logits[..., None] - normalizers[..., None, :]).tril(-1).exp().tril(-1)
    log_skipped = (-probabilities.clamp_max(_MAX_PROBABILITY)).log1p().sum(-1)
    return logits.scatter(-1, ranking, sorted_logits - normalizers + log_skipped)


def compute_first_pick_entropy(logits: Tensor) -> Tensor:
    """Return the entropy of the first pick in nats. The full ranking's has no closed form."""
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)


def _sort_logits(logits: Tensor, ranking: Tensor) -> tuple[Tensor, Tensor]:
    """Return `logits` in ranked order, and the log-sum-exp of the remaining ones at each pick."""
    sorted_logits = logits.gather(-1, ranking)
    return sorted_logits, sorted_logits.flip(-1).logcumsumexp(-1).flip(-1)
