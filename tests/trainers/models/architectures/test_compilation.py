"""Every network compiles to a single graph."""

import pytest
import torch

from squall.trainers.core.hardware import select_hardware
from squall.trainers.models import MODELS

TINY = {"name": "tiny", "channels": 4}
HRDA = {"name": "hrda", "network": TINY, "detail": 32}
SMALL_SEGFORMER = {"model_type": "segformer", "depths": [1] * 4, "decoder_hidden_size": 8}
OTHER_MODELS = [
    *("tiny", "resnet18", "dinov2", "daformer", "segformer", "torchvision"),
    {"name": "deeplabv2", "backbone": "resnet18", "auxiliary_weight": 0.1},
    {"name": "smp", "encoder": "resnet18"},
    {"name": "transformers", "config": SMALL_SEGFORMER},
]


def build_network(model):
    torch.compiler.reset()
    return MODELS.build_network(MODELS.parse_settings(model), 5, pretrained=False)


def run_seeded(network, images, seed):
    torch.manual_seed(seed)
    return network(images)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [HRDA, *OTHER_MODELS], ids=lambda model: MODELS.parse_settings(model).name
)
def test_training_and_inference_have_no_graph_breaks(model):
    network = build_network(model).to_hardware(select_hardware("cpu", "bfloat16"))
    compiled, images = (
        torch.compile(network, backend="eager", fullgraph=True),
        torch.rand(2, 3, 64, 96),
    )
    for mode in (network.train, network.eval):
        mode()
        # Eager first: transformers installs its hooks in the first pass.
        eager, traced = (run_seeded(module, images, 0).logits for module in (network, compiled))
        torch.testing.assert_close(traced, eager, atol=0.02 * eager.abs().max().item(), rtol=0)


def test_hrda_does_not_recompile_for_random_detail_crops():
    graphs = []
    network, images = build_network(HRDA), torch.rand(2, 3, 96, 128)
    compiled = torch.compile(
        network, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    for seed in range(3):
        traced, eager = (run_seeded(module, images, seed) for module in (compiled, network))
        torch.manual_seed(seed)
        starts = [8 * int(torch.randint(offset_count, ())) for offset_count in (8, 12)]
        (top, left), box = starts, traced.weighted_logits[1].box
        assert images[..., *box].equal(images[..., top : top + 32, left : left + 32])
        torch.testing.assert_close(traced.logits, eager.logits)
    assert len(graphs) == 1
