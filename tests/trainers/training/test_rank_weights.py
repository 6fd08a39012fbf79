import numpy as np
import pytest

from squall.trainers.core.errors import InputError
from squall.trainers.data.dataset import open_data
from squall.trainers.step import DEFAULT_WEIGHTING, ClassWeighting
from squall.trainers.training.rank_weights import add_rank_weights
from support import TINY, make_tiny_config, make_trainer

RANKING = np.array([2, 0, 1])


def test_weights_fall_linearly_along_the_ranking():
    weighting = add_rank_weights(DEFAULT_WEIGHTING, RANKING, make_tiny_config())
    assert weighting.loss_weights == pytest.approx([0.55, 0.1, 1])


def test_weights_of_the_action_and_a_missing_ranking_are_left_unchanged():
    config, explicit = make_tiny_config(), ClassWeighting(np.ones(3))
    assert add_rank_weights(explicit, RANKING, config).loss_weights is explicit.loss_weights
    assert add_rank_weights(DEFAULT_WEIGHTING, None, config) == DEFAULT_WEIGHTING


@pytest.mark.parametrize(
    ("changes", "weighting"),
    [
        ({"method": "squall"}, DEFAULT_WEIGHTING),
        ({"method": TINY["method"] | {"logit_adjustment": 0.5}}, DEFAULT_WEIGHTING),
        ({"balanced_source": True}, DEFAULT_WEIGHTING),
        ({}, ClassWeighting(logit_offsets=np.ones(3))),
    ],
)
def test_auto_adds_no_weights_to_another_class_balance_correction(changes, weighting):
    assert add_rank_weights(weighting, RANKING, make_tiny_config(**changes)).loss_weights is None
    config = make_tiny_config(**changes, min_loss_weight=0.2)
    assert add_rank_weights(weighting, RANKING, config).loss_weights.min() == pytest.approx(0.2)


@pytest.mark.parametrize("value", [1.5, "none"])
def test_invalid_min_loss_weight_is_rejected(value):
    with pytest.raises(InputError, match=r"min_loss_weight.*auto or a number from 0 to 1"):
        make_tiny_config(min_loss_weight=value)


def test_keep_rates_scale_only_the_losses_on_pseudo_labels(tiny_data):
    baseline, halved = (
        make_trainer(tiny_data).train_step(None, ClassWeighting(keep_rates=rates)).losses
        for rates in (None, np.full(11, 0.5))
    )
    assert halved["source"] == baseline["source"]
    assert halved["masked"] == pytest.approx(baseline["masked"] / 2)
    assert baseline["mix"] / 2 < halved["mix"] < baseline["mix"]


def test_scene_classes_that_are_not_listed_become_background(tiny_data):
    data, _ = open_data(make_tiny_config(classes=["background", "sky", "road"]))
    all_counts, counts = tiny_data.class_pixels.sum(0), data.class_pixels.sum(0)
    assert counts.tolist() == [all_counts.sum() - all_counts[[4, 0]].sum(), *all_counts[[4, 0]]]
    with pytest.raises(InputError, match="a list of `background`"):
        make_tiny_config(classes=["background", "tram"])
