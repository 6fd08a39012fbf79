import copy

import torch

from squall.trainers.models import MODELS
from squall.trainers.models.architectures import heads, mit_block


def run_backward_pass(network, images):
    """Return the gradients and buffers after one pass, and the number of saved activations."""
    saved = []
    torch.manual_seed(0)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        logits = network.train()(images).logits
    logits.square().mean().backward()
    gradients = {name: value.grad for name, value in network.named_parameters()}
    return gradients | dict(network.named_buffers()), sum(tensor.numel() for tensor in saved)


def test_checkpointing_saves_memory_and_preserves_gradients_and_statistics(monkeypatch):
    network = MODELS.build_network(
        MODELS.parse_settings({"name": "daformer", "pretrained": False}), 3, False
    )
    images = torch.rand(2, 3, 128, 128)
    monkeypatch.setattr(heads, "_MIN_CHECKPOINTED_ELEMENTS", 0)
    actual, saved_count = run_backward_pass(copy.deepcopy(network), images)
    for module in heads, mit_block:
        monkeypatch.setattr(module, "run_with_checkpointing", lambda function, x, _: function(x))
    expected, baseline_count = run_backward_pass(network, images)
    torch.testing.assert_close(actual, expected)
    assert saved_count < 0.7 * baseline_count
