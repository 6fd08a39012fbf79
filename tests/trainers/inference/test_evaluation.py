import pytest
import torch

from squall.trainers.inference.evaluation import compute_confusion_matrix
from squall.trainers.inference.metrics import compute_class_iou, compute_optional_mean
from squall.trainers.inference.predictor import compute_argmax_labels
from squall.trainers.models import resize_maps
from squall.trainers.models.copies import copy_for_inference
from squall.trainers.training.networks import build_network
from support import make_tiny_config


def compute_iou(labels, predictions):
    return compute_class_iou(
        compute_confusion_matrix(torch.tensor(labels), torch.tensor(predictions), 3).numpy()
    )


def test_iou_skips_ignored_pixels():
    assert compute_iou([0, 0, 1, 1, 2, 255], [0, 1, 1, 1, 0, 2]) == pytest.approx(
        [100 / 3, 200 / 3, 0]
    )


def test_class_absent_from_ground_truth_is_not_averaged():
    scores = compute_iou([0, 0, 1, 1], [0, 2, 1, 1])
    assert scores == [50, 100, None]
    assert compute_optional_mean(scores) == 75


@pytest.mark.parametrize("size", [(1, 1), (5, 3), (12, 17), (131, 2000)])
def test_labels_equal_argmax_of_upsampled_logits(size):
    logits = torch.randn(1, 19, 12, 17, generator=torch.Generator().manual_seed(0))
    mismatches = compute_argmax_labels(logits, size) != resize_maps(logits, size)[0].argmax(0)
    assert mismatches.float().mean() < 1e-4


@pytest.mark.parametrize("model", ["tiny", "daformer", "dinov2"])
def test_inference_copy_gives_identical_bfloat16_logits(model):
    network = build_network(make_tiny_config(model=model, precision="bfloat16"), False).eval()
    image = torch.rand(1, 3, 40, 56)
    assert copy_for_inference(network)(image).logits.equal(network(image).logits)
