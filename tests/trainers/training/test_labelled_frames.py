import pytest
import torch

from squall.trainers.data.batches import Crops
from squall.trainers.data.classes import IGNORE
from squall.trainers.data.dataset import open_data
from squall.trainers.methods.parts.labelled_views import complete_labels
from squall.trainers.step import PseudoLabels
from support import TINY, advance_stage, make_tiny_config, make_trainer

NIGHT, FOG = TINY["targets"]
TARGETS = [NIGHT | {"labelled": {"scenes": 3, "offset": 30}}, FOG]


@pytest.fixture(scope="module")
def data():
    return open_data(make_tiny_config(targets=TARGETS))[0]


@pytest.mark.parametrize(
    "changes",
    [
        {"method": "mic", "retention": "paper"},
        {"method": "vblc+dacs", "retention": "none", "stages": [["night", "fog"]]},
        {"method": "squall", "retention": "squall"},
        {"method": "squall", "retention": "squall", "source_free": True},
        {"method": "squall", "retention": "squall", "cache_features": True},
    ],
    ids=str,
)
def test_labelled_frames_train_only_in_their_stage(data, changes):
    if changes.get("cache_features"):
        changes = changes | {"model": {"name": "frozen", "network": TINY["model"]}}
    trainer = make_trainer(data, targets=TARGETS, **changes)
    assert trainer.train_step(None).losses["labelled"] > 0
    advance_stage(trainer)
    assert trainer.finished or "labelled" not in trainer.train_step(None).losses


def test_labels_supersede_pseudo_labels_and_many_frames_add_batches():
    night = NIGHT | {"scenes": 42, "labelled": {"scenes": 21, "offset": 10}}
    data = open_data(make_tiny_config(targets=[night]))[0]
    result = make_trainer(data, targets=[night], batch_size=8).train_step(None)
    assert {"labelled", "labelled_2"} < set(result.losses) and "labelled_3" not in result.losses
    is_unlabelled = result.step.batch["target"].windows[:, 0] >= 21
    assert 0 < is_unlabelled.sum() < 8
    assert result.pseudo.weights.flatten(1).any(1).tolist() == is_unlabelled.tolist()


def test_teacher_completes_partial_labels():
    crops = Crops(torch.zeros(1, 3, 1, 2), torch.tensor([[[3, IGNORE]]]))
    pseudo = PseudoLabels(torch.tensor([[[1, 2]]]), torch.full((1, 1, 2), 0.5), None)
    view = complete_labels(crops, pseudo)
    assert (view.labels.tolist(), view.weights.tolist()) == ([[[3, 2]]], [[[1, 0.5]]])
