"""CUDA graphs and compilation must reproduce the eager step."""

import pytest
import torch

from gpu_support import (
    NETWORKS,
    PLAIN,
    assert_relative_error,
    assert_steps_match,
    make_cpu_and_gpu_trainers,
)
from squall.trainers.acceleration.cuda_graphs import GraphedForward
from squall.trainers.training import executor
from support import TINY, make_trainer

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("batch_views", [True, False])
@pytest.mark.parametrize("model", NETWORKS, ids=lambda model: model["name"])
def test_cuda_graphs_match_eager_step(tiny_data, model, batch_views):
    changes = PLAIN | {"model": model, "crop": 64, "device": "cuda", "batch_views": batch_views}
    changes |= {"steps": 3, "batch_norm": "batch", "accumulated_batches": 2}
    eager, graphed = (make_trainer(tiny_data, **changes, cuda_graphs=x) for x in (False, True))
    for _ in range(3):
        graphed.student.load_state_dict(eager.student.state_dict())
        assert_steps_match(graphed, eager)
    assert graphed.executor.plan.cuda_graphs
    buffers = (dict(trainer.student.named_buffers()) for trainer in (graphed, eager))
    torch.testing.assert_close(*buffers, atol=1e-3, rtol=1e-2)


def test_input_gradient_of_a_graph_leaves_parameter_gradients_unchanged():
    layer, inputs = torch.nn.Linear(4, 4).cuda(), torch.rand(2, 4, device="cuda").requires_grad_()
    graphed = GraphedForward(layer, layer.forward)
    gradients = [torch.autograd.grad(f(inputs).square().sum(), inputs) for f in (graphed, layer)]
    torch.testing.assert_close(*gradients)
    assert layer.weight.grad is None
    for _ in range(2):
        graphed(inputs).sum().backward()
    assert layer.bias.grad.tolist() == [4] * 4


@pytest.mark.parametrize(
    "side_effect",
    [lambda maps: float(maps.detach().sum()), lambda _: torch.rand(())],
    ids=["synchronises", "uses_cpu_rng"],
)
def test_uncapturable_network_trains_without_graphs(tiny_data, side_effect):
    cpu, gpu = make_cpu_and_gpu_trainers(tiny_data)
    gpu.student.decoder.smooth.register_forward_pre_hook(lambda _, x: side_effect(x[0]) and None)
    assert_steps_match(gpu, cpu, 2)
    assert not gpu.executor.plan.cuda_graphs
    assert torch.rand(2, device="cuda").isfinite().all()


@pytest.mark.parametrize(
    ("headroom_results", "uses_graphs"), [([False, True], True), ([False] * 2, False)]
)
def test_low_memory_disables_batched_views_before_graphs(
    tiny_data, monkeypatch, headroom_results, uses_graphs
):
    monkeypatch.setattr(executor, "has_memory_headroom", iter(headroom_results).__next__)
    cpu, gpu = make_cpu_and_gpu_trainers(tiny_data)
    assert_steps_match(gpu, cpu)
    assert (gpu.executor.plan.batch_views, gpu.executor.plan.cuda_graphs) == (False, uses_graphs)


@torch.no_grad()
def test_inference_graphs_use_current_weights(tiny_data):
    trainer = make_trainer(tiny_data, device="cuda", steps=3, optimizer={"learning_rate": 0.01})
    images = torch.rand(2, 3, 32, 32, device="cuda")
    for _ in range(3):
        with torch.enable_grad():
            trainer.train_step(None)
        replayed = trainer.executor.run_inference(trainer.student.eval(), images).logits
        assert_relative_error(replayed, trainer.student(images).logits, 0.001)
    assert trainer.executor._inference


@pytest.mark.parametrize("model", [TINY["model"], NETWORKS[1]], ids=lambda model: model["name"])
def test_compiled_step_matches_eager_step(tiny_data, model):
    trainer = make_trainer(tiny_data, model=model, crop=64, device="cuda")
    trainer.train_step(None)
    step = trainer.sample_step(None, 1)
    expected = trainer.executor.run_dry_step(step, False)
    for _ in range(2):
        assert trainer.executor.run_dry_step(step, True).is_close(expected)
    assert trainer.executor.plan.cuda_graphs
