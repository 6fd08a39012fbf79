import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchvision.models.optical_flow import raft_large

from squall.trainers.data.batches import sample_crops, to_image_tensor
from squall.trainers.data.class_sampling import ClassSampler
from squall.trainers.methods.adversarial.discriminators import Adversary, compute_self_information
from squall.trainers.methods.adversarial.distillation import (
    compute_kl_divergence,
    compute_strip_means,
)
from squall.trainers.methods.parts.alignment import RaftAligner, align_by_flow, align_identity
from squall.trainers.methods.parts.cross_entropy import cross_entropy
from squall.trainers.methods.parts.feature_distance import (
    compute_feature_distance,
    compute_thing_mask,
)
from squall.trainers.methods.parts.reference import refine_probabilities
from squall.trainers.methods.parts.visibility import boost_visibility
from squall.trainers.models import MODELS, Output
from squall.trainers.training.networks import build_network
from squall.trainers.training.trainer import Trainer
from support import CPU, make_tiny_config

CLASS_PIXELS = np.array([[980, 20, 0, 0], [990, 0, 10, 0]])


def make_pixel_row(*probabilities):
    return torch.tensor(probabilities).T[None, :, None, :]


def test_rare_class_sampling_uses_softmax_and_skips_absent_classes():
    probabilities = ClassSampler(CLASS_PIXELS).compute_probabilities(0.01)
    assert probabilities == pytest.approx([0, 1 / (1 + math.exp(0.5)), 1 / (1 + math.exp(-0.5)), 0])
    samples = ClassSampler(CLASS_PIXELS).sample_frames(probabilities, 50, np.random.default_rng(0))
    assert set(samples) == {(0, 1), (1, 2)}


def test_ranking_reassigns_sampling_probabilities():
    rare = ClassSampler(CLASS_PIXELS).compute_probabilities(0.01)
    ranked = ClassSampler(CLASS_PIXELS).compute_probabilities(0.01, np.array([3, 0, 2, 1]))
    assert ranked == pytest.approx(rare[[2, 0, 1, 3]])


def test_crop_is_resampled_until_it_contains_the_requested_class(tiny_data):
    def count_sky_crops(requests):
        crops = sample_crops(
            [tiny_data.source], 40, (16, 16), np.random.default_rng(0), CPU, requests
        )
        return (crops.labels == sky).flatten(1).any(1).sum()

    sky = tiny_data.source.classes.names.index("sky")
    assert count_sky_crops([(0, sky)] * 40) > count_sky_crops([(0, None)] * 40) + 8


def test_feature_distance_covers_positions_dominated_by_one_thing_class():
    labels = torch.tensor([[[1, 1, 1, 1, 0, 0], [1, 255, 2, 2, 0, 0]]])
    mask = compute_thing_mask(labels, torch.isin(torch.arange(256), torch.tensor([1, 2])), (1, 3))
    assert mask.tolist() == [[[True, False, False]]]
    features = make_pixel_row([3.0, 4.0], [9.0, 9.0], [9.0, 9.0]).requires_grad_()
    assert compute_feature_distance(features, features.detach() * 0, mask) == 5
    empty = compute_feature_distance(features, features.detach(), mask & False)
    empty.backward()
    assert empty == 0 and not features.grad.any()


def test_refign_blends_by_entropy_and_static_class_mask():
    target, reference = (
        make_pixel_row([0.5, 0.5], [0.5, 0.5]),
        make_pixel_row([0.9, 0.1], [0.1, 0.9]),
    )
    refined = refine_probabilities(
        target, *align_identity(None, None, reference), torch.tensor([True, False])
    )
    assert_close(refined, make_pixel_row([0.9, 0.3], [0.3, 0.7]))
    confident = make_pixel_row([1.0, 0.0], [1.0, 0.0])
    assert_close(
        refine_probabilities(
            confident, *align_identity(None, None, reference), torch.ones(2).bool()
        ),
        confident,
    )


def test_refign_receives_clear_references_of_generated_crops(paired_data):
    crops = sample_crops([paired_data.targets["night"]], 4, (32, 32), np.random.default_rng(0), CPU)
    assert crops.references.mean() > 1.5 * crops.images.mean()
    config = make_tiny_config(method="refign")
    trainer = Trainer(config, paired_data, build_network(config, False), 0)
    uses_reference = [trainer.train_step(None).target is None for _ in range(6)]
    assert set(uses_reference) == {True, False}


def test_flow_alignment_uses_forward_backward_consistency():
    values, flow = torch.arange(4.0).view(1, 1, 1, 4), torch.zeros(1, 2, 1, 4)
    flow[:, 0] = 1
    warped, certainty, in_bounds = align_by_flow(values, flow, -flow)
    assert_close(warped.flatten()[:3], torch.tensor([1.0, 2, 3]))
    assert in_bounds.flatten().tolist() == [True, True, True, False]
    assert_close(certainty, torch.ones(1, 1, 1, 4))
    assert_close(align_by_flow(values, flow, flow).certainty, certainty * math.exp(-0.5))


def test_raft_aligns_crops_of_any_size(tmp_path):
    torch.save(raft_large().state_dict(), tmp_path / "raft.pth")
    images, values = torch.rand(1, 3, 33, 50), torch.rand(1, 5, 33, 50)
    with torch.no_grad():
        aligned = RaftAligner(str(tmp_path / "raft.pth"), CPU)(images, images.flip(3), values)
    assert aligned.values.shape == values.shape and aligned.certainty.isfinite().all()


def test_visibility_boost_raises_fog_contrast_and_night_brightness(paired_data):
    fog, night = (
        to_image_tensor(paired_data.targets[name][0].image[None], CPU) for name in ("fog", "night")
    )
    assert boost_visibility(fog).std() > 1.2 * fog.std()
    assert boost_visibility(night).mean() > night.mean()


def test_unit_logit_loss_is_scale_invariant():
    output = Output(make_pixel_row([30.0, 40.0]), None)
    loss = cross_entropy(output, torch.tensor([[[1]]]), unit_logits=True)
    assert loss.item() == pytest.approx(math.log(1 + math.exp(-0.2)))


def test_self_information_sums_to_normalised_entropy():
    (level,) = compute_self_information(
        Output(make_pixel_row([0.25] * 4).log(), None), torch.zeros(1, 1)
    )
    assert_close(level.flatten(), torch.full((4,), 0.25))


def test_adversarial_and_discriminator_losses_have_disjoint_gradients():
    adversary = Adversary(MODELS.build_network(MODELS.parse_settings("tiny"), 19, False))
    assert sum(p.numel() for p in adversary.parameters()) == 2_781_121
    maps = [torch.rand(1, 19, 32, 32, requires_grad=True)]
    adversary.compute_adversarial_loss(maps).backward()
    assert maps[0].grad.any() and all(p.grad is None for p in adversary.parameters())
    maps[0].grad = None
    adversary.compute_discriminator_loss(maps, maps).backward()
    assert maps[0].grad is None and all(p.grad is not None for p in adversary.parameters())


def test_kl_divergence_is_averaged_over_pixels_and_classes():
    teacher, student = (Output(make_pixel_row(p).log(), None) for p in ([0.5, 0.5], [0.25, 0.75]))
    assert compute_kl_divergence(teacher, student).item() == pytest.approx(math.log(2 * 2 / 3) / 4)


def test_strip_means_are_row_and_column_means_of_squares():
    level = torch.arange(16.0).view(1, 1, 4, 4).sqrt()
    assert compute_strip_means(level)[0, :8].tolist() == pytest.approx(
        [1.5, 5.5, 9.5, 13.5, 6, 7, 8, 9]
    )
    assert compute_strip_means(level).shape == (1, 2 * 4 * (1 + 2 + 4))
