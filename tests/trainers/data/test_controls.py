import numpy as np
import pytest

from squall.trainers.core.errors import InputError
from squall.trainers.data.dataset import open_data
from support import make_tiny_config, make_trainer


def test_no_target_control_trains_on_source_images_and_scores_the_targets(tiny_data):
    data, scoring_data = open_data(make_tiny_config(control="no-target"))
    assert list(data.targets) == list(scoring_data.targets) == ["night", "fog"]
    for frames in data.targets.values():
        assert len(frames) == len(data.source) and frames[0].label is None
        assert np.array_equal(frames[0].image, tiny_data.source[0].image)
    assert scoring_data.targets["night"].weather == "night"


def test_all_labels_control_trains_on_the_labels_of_every_target_frame(tiny_data):
    data, _ = open_data(make_tiny_config(control="all-labels"))
    frames = data.labelled["night"].frames
    assert len(frames) == len(tiny_data.targets["night"])
    assert np.array_equal(frames[0].image, tiny_data.targets["night"][0].image)
    assert "labelled" in make_trainer(data, control="all-labels").train_step(None).losses


def test_all_labels_control_names_the_target_without_labels():
    with pytest.raises(InputError, match="`labels` for the images of target 'rain'"):
        make_tiny_config(control="all-labels", targets=[{"name": "rain", "images": "rain"}])
