"""Training on a GPU must match the CPU. `make test-gpu` runs these tests, without Ray."""

import copy

import numpy as np
import pytest
import torch

from gpu_support import (
    CACHED,
    NETWORKS,
    PLAIN,
    assert_relative_error,
    assert_steps_match,
    make_cpu_and_gpu_trainers,
)
from squall.trainers.data.dataset import open_data
from squall.trainers.methods import METHODS
from squall.trainers.retention import RETENTIONS
from squall.trainers.training.networks import build_network
from squall.trainers.training.source_trainer import SourceTrainer
from support import (
    TINY,
    advance_stage,
    make_tiny_config,
    make_trainer,
    run_step_and_get_gradient,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("retention", RETENTIONS.entries)
@pytest.mark.parametrize("method", METHODS.entries)
def test_two_stages_match_cpu_gradients(tiny_data, paired_data, method, retention):
    data = paired_data if make_tiny_config(method=method).needs_references else tiny_data
    has_teacher = "confidence_threshold" in METHODS.get_settings_type(method).model_fields
    settings = TINY["method"] | {"name": method} if has_teacher else method
    cpu, gpu = make_cpu_and_gpu_trainers(data, method=settings, retention=retention)
    while not cpu.finished:
        assert_steps_match(gpu, cpu, 2)
        advance_stage(cpu), advance_stage(gpu)


@pytest.mark.parametrize(("retention", "rounds"), [("none", 0), ("squall", 1)])
def test_cached_features_match_cpu_gradients_and_predictions(tiny_data, retention, rounds):
    method = TINY["method"] | {"name": "squall", "rounds": rounds}
    cpu, gpu = make_cpu_and_gpu_trainers(tiny_data, **CACHED, method=method, retention=retention)
    assert_steps_match(gpu, cpu, 2)
    image = tiny_data.source[0].image
    logits = (trainer.get_model().predictor.compute_logits(image) for trainer in (gpu, cpu))
    assert_relative_error(*logits, 0.05)


@pytest.mark.parametrize("inputs", [{}, CACHED], ids=["pixels", "tokens"])
def test_source_training_matches_cpu_gradients(tiny_data, inputs):
    changes = PLAIN | {
        **inputs,
        "balanced_source": True,
        "retention": "none",
    }
    configs = (make_tiny_config(**changes, device=device) for device in ("cuda", "cpu"))
    gpu, cpu = (SourceTrainer(c, tiny_data, build_network(c, pretrained=False)) for c in configs)
    assert_steps_match(gpu, cpu, 2)
    assert gpu.executor.plan.cuda_graphs


@pytest.mark.parametrize("inputs", [{}, CACHED], ids=["pixels", "tokens"])
def test_labelled_frames_match_cpu_gradients(tmp_path, inputs):
    targets = [TINY["targets"][0] | {"labelled": {"scenes": 3, "offset": 30}}]
    data = open_data(make_tiny_config(targets=targets), tmp_path)[0]
    cpu, gpu = make_cpu_and_gpu_trainers(data, targets=targets, retention="squall", **inputs)
    assert_steps_match(gpu, cpu)
    assert gpu.train_step(None).losses["labelled"] > 0


@pytest.mark.parametrize(
    "changes",
    [
        {"source_free": True},
        {"recompute_activations": True},
        {"method": {"name": "squall", "rounds": 1}},
    ],
    ids=str,
)
def test_option_matches_cpu_gradients(tiny_data, changes):
    cpu, gpu = make_cpu_and_gpu_trainers(tiny_data, **changes)
    assert_steps_match(gpu, cpu, 2)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_matches_cpu_gradient(tiny_data, precision):
    cpu, gpu = make_cpu_and_gpu_trainers(tiny_data, precision=precision)
    assert_steps_match(gpu, cpu, tolerance=0.2)


@pytest.mark.parametrize("model", NETWORKS, ids=lambda model: model["name"])
def test_network_matches_cpu_prediction_and_trains(tiny_data, model):
    cpu, gpu = make_cpu_and_gpu_trainers(
        tiny_data, model=model, crop=64, precision="auto", batch_norm="batch"
    )
    image = tiny_data.source[0].image
    assert_relative_error(
        *(trainer.get_model().predictor.logits(image) for trainer in (gpu, cpu)), 0.1
    )
    gradient = run_step_and_get_gradient(gpu)
    assert gradient.any() and gradient.isfinite().all()


@pytest.mark.parametrize("retention", RETENTIONS.entries)
def test_step_has_no_device_synchronisation(tiny_data, retention):
    trainer = make_trainer(tiny_data, retention=retention, device="cuda")
    trainer.train_step(None), advance_stage(trainer), trainer.train_step(None)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = trainer.train_step(np.arange(11)).losses
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(loss.isfinite() for loss in losses.values())


def test_cpu_checkpoint_resumes_on_gpu(tiny_data):
    cpu, gpu = make_cpu_and_gpu_trainers(tiny_data, retention="squall")
    cpu.train_step(None), advance_stage(cpu), cpu.train_step(None)
    gpu.load_state_dict(copy.deepcopy(cpu.state_dict()))
    assert_steps_match(gpu, cpu)
