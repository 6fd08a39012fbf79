import math

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from torch import nn
from torch.testing import assert_close

from squall.trainers.data.batches import Crops
from squall.trainers.methods.parts.class_mix import apply_class_mix, get_class_orders
from squall.trainers.methods.parts.cross_entropy import cross_entropy
from squall.trainers.methods.parts.ema_teacher import (
    TeacherSettings,
    compute_pseudo_labels,
    update_teacher,
)
from squall.trainers.methods.parts.masking import mask_patches
from squall.trainers.methods.parts.photometric import apply_color_jitter, apply_gaussian_blur
from squall.trainers.models import Output
from squall.trainers.step import PseudoLabels, Step
from squall.trainers.training.optimizer import OptimizerSettings, compute_learning_rate_factor


def make_output(*pixels):
    logits = torch.tensor(pixels).log().T[None, :, None, :]
    return Output(logits, logits)


def mix_labels(labels, ranking):
    labels = torch.tensor(labels)[:, None]
    source = Crops(torch.ones(len(labels), 3, *labels.shape[1:]), labels)
    pseudo = PseudoLabels(torch.full_like(labels, 9), torch.full(labels.shape, 0.25), None)
    return apply_class_mix(source, source.images * 0, pseudo, np.tile(ranking, (len(labels), 1)))


def test_class_mix_pastes_the_top_ranked_half_of_present_classes():
    mixed = mix_labels([[0, 1, 2, 255], [3, 4, 4, 255]], ranking=[4, 2, 3, 0, 1])
    assert mixed.labels[:, 0].tolist() == [[0, 9, 2, 9], [9, 4, 4, 9]]
    assert mixed.weights[:, 0].tolist() == [[1, 0.25, 1, 0.25], [0.25, 1, 1, 0.25]]
    assert mixed.images[:, 0, 0].tolist() == [[1, 0, 1, 0], [0, 1, 1, 0]]
    assert mixed.pasted_pixels.tolist() == [[1, 0, 1, 0, 0], [0, 0, 0, 0, 2]]


def test_class_mix_never_pastes_ignored_pixels():
    assert mix_labels([[255, 255]], ranking=[0, 1]).labels.tolist() == [[[9, 9]]]


def test_class_orders_are_random_per_image_without_a_ranking():
    orders = get_class_orders(Step({}, None, 0, 0.0, (0,)), image_count=4, class_count=11)
    assert len({tuple(order) for order in orders}) == 4
    assert (np.sort(orders) == np.arange(11)).all()


def test_cross_entropy_is_weighted_and_divided_by_the_pixel_count():
    loss = cross_entropy(
        make_output([0.5, 0.5], [0.2, 0.8], [0.9, 0.1]),
        torch.tensor([[[0, 1, 255]]]),
        torch.tensor([[[1, 0.5, 1]]]),
    )
    assert loss.item() == pytest.approx(-(math.log(0.5) + 0.5 * math.log(0.8)) / 3)


def test_cross_entropy_of_ignored_pixels_is_zero():
    assert cross_entropy(make_output([0.5, 0.5]), torch.tensor([[[255]]])).item() == 0


def test_pseudo_labels_share_one_weight_and_skip_padding():
    teacher = make_output([0.99, 0.01], [0.4, 0.6], [0.3, 0.7], [0.01, 0.99])
    valid = torch.tensor([[[True, True, True, False]]])
    pseudo = compute_pseudo_labels(teacher.logits.exp(), valid, TeacherSettings(name="dacs"))
    assert pseudo.labels.flatten().tolist() == [0, 1, 1, 255]
    assert pseudo.weights.flatten().tolist() == pytest.approx([1 / 3, 1 / 3, 1 / 3, 0])


@pytest.mark.parametrize(("step", "expected"), [(0, 1.0), (3, 0.25), (500, 0.01)])
def test_ema_update_rate_decreases_with_the_step_index(step, expected):
    teacher, student = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    nn.init.zeros_(teacher.weight)
    nn.init.ones_(student.weight)
    update_teacher(teacher, student, step, decay=0.99)
    assert teacher.weight.item() == pytest.approx(expected)


def test_mask_patches_fills_whole_patches():
    masked = mask_patches(torch.ones(1, 1, 2, 4), np.array([[[[True, False]]]]), torch.tensor(0.5))
    assert masked[0, 0].tolist() == [[0.5, 0.5, 1, 1]] * 2


def test_color_jitter_uses_per_image_parameters():
    images = torch.tensor([0.6, 0.4, 0.2]).view(1, 3, 1, 1).repeat(4, 1, 2, 2)
    strengths = np.diag([0.1, 0.5, -1.0, 0.5])
    luma = 0.299 * 0.6 + 0.587 * 0.4 + 0.114 * 0.2
    opposite = [2 * luma - value for value in (0.6, 0.4, 0.2)]
    expected = torch.tensor([[0.7, 0.5, 0.3], [0.9, 0.6, 0.3], [luma] * 3, opposite])
    assert_close(apply_color_jitter(images, *strengths)[:, :, 1, 0], expected)


def test_blur_matches_scipy():
    images, sigma = torch.rand(2, 3, 12, 15), np.array([0.4, 1.1])
    for image, blurred, image_sigma in zip(
        images, apply_gaussian_blur(images, sigma), sigma, strict=True
    ):
        expected = gaussian_filter(image, image_sigma, mode="mirror", radius=4, axes=(1, 2))
        assert_close(blurred, torch.from_numpy(expected))


def test_learning_rate_warms_up_and_decays_linearly():
    rates = [
        compute_learning_rate_factor(step, 100, OptimizerSettings(warmup=0.1))
        for step in (0, 9, 50, 99)
    ]
    assert rates == pytest.approx([0.1, 0.91, 0.5, 0.01])


def test_ignored_rows_are_zeroed_after_computing_the_confidence_weight():
    probabilities = torch.tensor([0.99, 0.5, 0.5, 0.99]).view(1, 1, 4, 1)
    settings = TeacherSettings(name="dacs", ignored_rows=(1, 1))
    pseudo = compute_pseudo_labels(probabilities, torch.ones(1, 4, 1, dtype=torch.bool), settings)
    assert pseudo.weights.flatten().tolist() == [0, 0.5, 0.5, 0]
