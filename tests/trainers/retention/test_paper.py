"""Equations 1 to 6 of Yang et al., against precomputed values."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from squall.trainers.retention.fourier import compose, compute_mean_amplitude, sample_regions
from squall.trainers.retention.paper.acquisition import (
    blend_labels,
    confidence,
    feature_weights,
    model_weights,
    previous_is_surer,
)


def make_row_image(*pixels):
    """Build a (1, C, 1, W) tensor from the channel values of each pixel."""
    return torch.tensor(pixels, dtype=torch.float32).T[None, :, None, :]


CURRENT = make_row_image([0.6, 0.4], [0.9, 0.1], [0.45, 0.55])
PREVIOUS = make_row_image([0.2, 0.8], [0.3, 0.7], [0.6, 0.4])


def test_equation_1_confidence_is_the_top_probability():
    assert confidence(CURRENT).flatten().tolist() == pytest.approx([0.6, 0.9, 0.55])


def test_equation_2_model_weights_interpolate_confidences():
    expected = [0.2 * 0.6 + 0.8 * 0.8, 0.2 * 0.9 + 0.8 * 0.7, 0.2 * 0.55 + 0.8 * 0.6]
    assert model_weights(CURRENT, PREVIOUS, 0.8).flatten().tolist() == pytest.approx(expected)


def test_equation_3_feature_weights_compare_distances_to_the_source_prototype():
    # TR_0 = (1, 0) and TR_1 = (3, 2). Class 2 is not predicted, so it is in no sum.
    features, labels = make_row_image([0, 0], [2, 0], [3, 2]), torch.tensor([[[0, 0, 1]]])
    prototypes = torch.tensor([[0.0, 0], [3, 0], [9, 9]])
    weights = feature_weights(features, labels, prototypes, torch.ones(3, dtype=torch.bool))
    assert weights.flatten().tolist() == pytest.approx([1 - 1 / 14, 1 - 1 / 14, 1 - 4 / 8])


def test_equation_3_is_per_image_and_skips_unobserved_classes():
    features = torch.cat([make_row_image([1.0], [3.0]), make_row_image([2.0], [4.0])])
    labels, observed_mask = torch.tensor([[[0, 1]], [[0, 1]]]), torch.tensor([True, False])
    weights = feature_weights(features, labels, torch.zeros(2, 1), observed_mask)
    assert weights.flatten().tolist() == pytest.approx([1 - 1 / 10, 1, 1 - 4 / 20, 1])


def test_equation_4_selects_pixels_with_higher_previous_confidence():
    assert previous_is_surer(CURRENT, PREVIOUS).flatten().tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("weight", "expected"),
    # The first pixel flips at 0.4 + 0.8·t > 0.6 + 0.2·t, the last at 0.45 + 0.6·t > 0.55 + 0.4·t.
    [(0.3, [0, 0, 1]), (0.4, [1, 0, 1]), (1.0, [1, 0, 0])],
)
def test_equation_5_blends_by_the_previous_feature_weights(weight, expected):
    assert blend_labels(CURRENT, PREVIOUS, weight).flatten().tolist() == expected


def test_weather_vector_is_the_mean_amplitude():
    # The transform of (a, b) is (a + b, a − b).
    vector = compute_mean_amplitude([make_row_image([0.2], [0.6]), make_row_image([0.3], [0.1])])
    assert vector.flatten().tolist() == pytest.approx([(0.8 + 0.4) / 2, (0.4 + 0.2) / 2])


def test_equation_6_keeps_the_phase_and_replaces_the_amplitude_inside_the_region():
    # Phases (+, −) with 0.5·(1.2, 0.4) give ((0.6 − 0.2) / 2, (0.6 + 0.2) / 2).
    images, amplitude = (
        make_row_image([0.1], [0.9]).repeat(2, 1, 1, 1),
        torch.tensor([[[1.2, 0.4]]]),
    )
    region = torch.tensor([[True, True], [False, True]]).view(2, 1, 1, 2)
    composed = compose(images, amplitude, torch.tensor([0.5, 0.5]), region)
    assert_close(composed.flatten(), torch.tensor([0.2, 0.4, 0.1, 0.4]))


def test_region_areas_span_the_requested_range():
    areas = sample_regions(200, (96, 128), (1 / 3, 1 / 2), np.random.default_rng(0)).mean((1, 2, 3))
    assert areas.min() == pytest.approx(1 / 3, abs=0.01)
    assert areas.max() == pytest.approx(1 / 2, abs=0.01)
