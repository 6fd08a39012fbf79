"""HeuSCM's state encoder: a variational autoencoder with a Gaussian-mixture prior."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence

from ...trainers.core.seeding import seed_torch_rng

_MODE_COUNT = 4
_PRETRAINING_STEPS, _LEARNING_RATE = 60, 0.01
_HIDDEN_DIM = 64
# With unit variance the posterior would collapse to the prior, because states lie in [0, 1].
_NOISE_VARIANCE = 0.01


class Posterior(NamedTuple):
    """log q(c | s) (..., K), and the means and standard deviations (..., K, Z) of q(z | s, c)."""

    log_modes: Tensor
    means: Tensor
    deviations: Tensor

    @property
    def latent(self) -> Tensor:
        """The expectation of z (..., Z)."""
        return (self.log_modes.exp()[..., None] * self.means).sum(-2)


class GmVae(nn.Module):
    def __init__(self, input_dim: int, latent_dim: int) -> None:
        super().__init__()
        output_dim = _MODE_COUNT * (1 + 2 * latent_dim)
        self.encoder = nn.Sequential(
            nn.Linear(input_dim, _HIDDEN_DIM), nn.Tanh(), nn.Linear(_HIDDEN_DIM, output_dim)
        )
        self.decoder = nn.Sequential(
            nn.Linear(latent_dim, _HIDDEN_DIM), nn.Tanh(), nn.Linear(_HIDDEN_DIM, input_dim)
        )
        self.prior_means = nn.Parameter(torch.randn(_MODE_COUNT, latent_dim) / 2)

    def forward(self, states: Tensor) -> Posterior:
        encoded = self.encoder(states).unflatten(-1, (_MODE_COUNT, -1))
        means, scales = encoded[..., 1:].chunk(2, -1)
        return Posterior(encoded[..., 0].log_softmax(-1), means, scales.sigmoid() + 1e-4)

    def compute_negative_elbo(self, states: Tensor) -> Tensor:
        """Return −E_q(c|s)[E_q(z|s,c) log p(s|z) − KL(q(z|s,c) ‖ p(z|c))] + KL(q(c|s) ‖ p(c))."""
        log_modes, means, deviations = self(states)
        posterior = Normal(means, deviations)
        error = (self.decoder(posterior.rsample()) - states[..., None, :]).square().sum(-1)
        divergence = kl_divergence(posterior, Normal(self.prior_means, 1)).sum(-1)
        mode_loss = error / (2 * _NOISE_VARIANCE) + divergence + log_modes + math.log(_MODE_COUNT)
        return (log_modes.exp() * mode_loss).sum(-1).mean()

    def compute_reconstruction_loss(self, states: Tensor) -> Tensor:
        """Return the mean squared error between `states` and their decoded expected latents."""
        return (self.decoder(self(states).latent) - states).square().mean()

    def fit_states(self, states: Tensor, seed: int) -> None:
        """Maximise the ELBO of `states`, then freeze the decoder and the prior."""
        optimizer = torch.optim.Adam(self.parameters(), _LEARNING_RATE)
        with seed_torch_rng(seed):
            for _ in range(_PRETRAINING_STEPS):
                optimizer.zero_grad()
                self.compute_negative_elbo(states).backward()
                optimizer.step()
        self.zero_grad()
        self.freeze_decoder()

    def freeze_decoder(self) -> None:
        self.decoder.requires_grad_(False)
        self.prior_means.requires_grad_(False)
