import torch
from torch.nn import functional as F

from squall.trainers.methods.parts.token_teacher import fit_discriminant
from squall.trainers.models.architectures.frozen import FrozenEncoder
from support import make_trainer


def test_discriminant_moves_a_biased_boundary_towards_the_gap_between_clusters():
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(2000) % 2
    tokens = 5 + 0.3 * torch.randn(2000, 64, generator=generator) + labels[:, None]
    # The prior's boundary passes through the second cluster, and the third class is absent.
    margin = tokens[:, 0] - 5.8
    log_priors = torch.stack([-margin, margin, torch.full_like(margin, -9)], 1).log_softmax(1)
    scores = F.linear(tokens, *fit_discriminant(tokens, log_priors))
    prior_error_count = (log_priors.argmax(1) != labels).sum()
    assert ((log_priors + scores).argmax(1) != labels).sum() < 0.6 * prior_error_count
    assert not scores[:, 2].any()


def test_token_teacher_labels_frames_without_encoding_them_again(tiny_data, monkeypatch):
    method = {"name": "squall", "rounds": 1}
    trainer = make_trainer(tiny_data, cache_features=True, method=method, retention="squall")
    for frames in (trainer.data.source, *trainer.data.targets.values()):
        frames.fill_cache("Encoding")
    assert trainer.student.encoder.pixels_per_token
    monkeypatch.delattr(FrozenEncoder, "forward")
    result = trainer.train_step(None)
    assert result.pseudo.labels.shape == result.step.batch["target"].labels.shape
    assert result.pseudo.weights.any()
