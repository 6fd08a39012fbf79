import copy
import itertools
import re

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from squall.trainers.methods import METHODS
from squall.trainers.models import MODELS
from squall.trainers.retention import RETENTIONS
from squall.trainers.training.networks import build_network
from squall.trainers.training.source_trainer import SourceTrainer, compute_source_cache_key
from support import TINY, advance_stage, assert_identical, make_tiny_config, make_trainer

DEEPLAB = {
    "name": "deeplabv2",
    "pretrained": False,
    "backbone": "resnet10t",
    "auxiliary_weight": 0.1,
}
SWITCHES = ["model_weights", "feature_weights", "blending", "replay"]


def run_steps(trainer, steps):
    for _ in range(steps):
        result = trainer.train_step(None)
        assert all(loss.isfinite() for loss in result.losses.values())
        if trainer.stage_finished:
            advance_stage(trainer)
    return trainer


def train_and_get_weights(data, **changes):
    trainer = make_trainer(data, **changes)
    # Varied, confident predictions, so that two teachers can disagree.
    with torch.no_grad():
        trainer.student.classifier.weight *= 20
        trainer.student.classifier.bias.zero_()
    student = run_steps(trainer, 12).student
    return torch.cat([value.flatten() for value in student.parameters()])


def get_method_settings(name):
    has_threshold = "confidence_threshold" in METHODS.get_settings_type(name).model_fields
    return TINY["method"] | {"name": name} if has_threshold else name


@pytest.mark.parametrize(
    ("method", "retention"), list(itertools.product(METHODS.entries, RETENTIONS.entries))
)
def test_every_method_and_retention_resumes_exactly(tiny_data, paired_data, method, retention):
    choices = {"method": get_method_settings(method), "retention": retention}
    tiny_data = paired_data if make_tiny_config(method=method).needs_references else tiny_data
    uninterrupted = run_steps(make_trainer(tiny_data, **choices), 11)
    resumed = make_trainer(tiny_data, **choices)
    for steps in (3, 3, 2, 3):
        state = copy.deepcopy(run_steps(resumed, steps).state_dict())
        resumed = make_trainer(tiny_data, **choices, seed=7)
        resumed.load_state_dict(state)
    assert_identical(resumed.state_dict(), uninterrupted.state_dict())


@pytest.mark.parametrize("switch", SWITCHES)
def test_each_paper_retention_switch_changes_the_weights(tiny_data, switch):
    off = {"name": "paper"} | dict.fromkeys(SWITCHES, False)
    plain = train_and_get_weights(tiny_data, retention="none")
    assert torch.equal(train_and_get_weights(tiny_data, retention=off), plain)
    assert not torch.equal(train_and_get_weights(tiny_data, retention=off | {switch: True}), plain)


def test_previous_teacher_is_immutable(tiny_data):
    trainer = run_steps(make_trainer(tiny_data), 6)
    before = copy.deepcopy(trainer.retention.previous_teacher.state_dict())
    assert before["encoder.0.1.num_batches_tracked"] == 6
    assert_identical(run_steps(trainer, 3).retention.previous_teacher.state_dict(), before)


def test_masked_view_does_not_update_running_statistics(tiny_data):
    student = run_steps(make_trainer(tiny_data, batch_norm="batch"), 1).student
    assert student.encoder[0][1].num_batches_tracked == 2


def test_frozen_batch_norm_keeps_source_statistics(tiny_data):
    trainer = run_steps(make_trainer(tiny_data), 2)
    trainer.forward_only(0)
    assert not run_steps(trainer, 6).student.encoder[0][1].running_mean.any()


def test_forward_only_changes_no_state(tiny_data):
    trainer = run_steps(make_trainer(tiny_data), 2)
    before = copy.deepcopy(trainer.state_dict())
    trainer.forward_only(0)
    assert_identical(trainer.state_dict(), before)


def test_training_preserves_global_rng_state(tiny_data):
    before = torch.get_rng_state()
    run_steps(make_trainer(tiny_data), 2)
    assert torch.equal(torch.get_rng_state(), before)


def test_crops_do_not_depend_on_the_method(tiny_data):
    batches = [
        run_steps(make_trainer(tiny_data, **changes), 7).train_step(None).step.batch
        for changes in ({}, {"method": "daformer", "retention": "none"})
    ]
    assert_identical(*batches)


@pytest.mark.parametrize(
    "changes",
    [
        {"batch_size": 1},
        {"batch_size": 1, "retention": "squall", "batch_norm": "batch"},
        {"crop": 48},
        {"source_free": True},
        {"steer_sampling": True},
        {"method": {"name": "mic", "masked": "source-and-target"}},
        {"model": {"name": "hrda", "network": TINY["model"], "detail": 32}, "crop": 64},
        {"model": {"name": "hrda", "network": TINY["model"], "detail": 32}, "method": "mtkt"},
        {"model": DEEPLAB, "method": "advent", "optimizer": {"algorithm": "sgd"}},
        *(
            {"stages": [["night", "fog"]], "method": method, "retention": "squall"}
            for method in ("mic", "mtkt", "multi-dis")
        ),
    ],
)
def test_edge_case_configs_complete_a_stage(tiny_data, changes):
    assert run_steps(make_trainer(tiny_data, **changes), 6).stage_index == 1


def test_bfloat16_matches_float32(tiny_data):
    losses = [
        make_trainer(tiny_data, precision=precision).train_step(None).losses
        for precision in ("float32", "bfloat16")
    ]
    assert losses[0] != losses[1]
    torch.testing.assert_close(*losses, rtol=0.03, atol=0)


def test_source_training_lowers_the_loss(tiny_data):
    config = make_tiny_config(source_steps=60, source_optimizer={"learning_rate": 0.005})
    trainer = SourceTrainer(config, tiny_data, build_network(config, pretrained=False))
    first, _, last = (trainer.train_steps(steps)["source"] for steps in (5, 50, 5))
    assert last < 0.6 * first


def test_source_cache_key_depends_only_on_source_settings(tiny_data):
    key = compute_source_cache_key(make_tiny_config(), tiny_data)
    assert (
        compute_source_cache_key(
            make_tiny_config(agent="rare", retention="none", steps=9), tiny_data
        )
        == key
    )
    for changes in ({"seed": 1}, {"source_steps": 7}, {"model": "tiny"}, {"crop": 40}):
        assert compute_source_cache_key(make_tiny_config(**changes), tiny_data) != key


@pytest.mark.parametrize(
    "name",
    [
        # A mask classifier cannot be trained, so it has no features.
        *(name for name in MODELS.entries if name != "mask-classifier"),
        *("resnet18", "mobilenetv3_small_050", "convnext_atto"),
        *("vit_tiny_patch16_224", "swin_tiny_patch4_window7_224"),
    ],
)
def test_models_accept_any_size_at_batch_size_one(name):
    network = build_network(make_tiny_config(model=name), pretrained=False)
    for size in ((32, 32), (70, 101)):
        output = network(torch.rand(1, 3, *size))
        assert output.logits.shape[:2] == (1, 11)
        assert output.features.shape[1] == network.feature_width


def compute_gradient(trainer, steps):
    """Run one optimiser step on `steps`, and return the applied gradient."""
    gradients = []
    optimizer = trainer.updater.optimizers[0]
    optimizer.register_step_pre_hook(
        lambda *_: gradients.append(
            torch.cat([p.grad.flatten() for p in trainer.student.parameters()])
        )
    )
    trainer.executor.run_step(steps, 1)
    return gradients[0]


def test_accumulation_averages_gradients(tiny_data):
    steps = [make_trainer(tiny_data).sample_step(None, 0, index) for index in (0, 1)]
    individual = [
        compute_gradient(make_trainer(tiny_data, precision="float32"), [step]) for step in steps
    ]
    accumulated = compute_gradient(make_trainer(tiny_data, precision="float32"), steps)
    assert not torch.allclose(*individual)
    torch.testing.assert_close(accumulated, sum(individual) / 2)


@pytest.mark.parametrize("network", [{"name": "segformer", "pretrained": False}, DEEPLAB])
def test_activation_checkpointing_is_exact(tiny_data, network):
    model = {"name": "hrda", "network": network, "detail": 32}
    choices = {"model": model, "batch_norm": "batch", "crop": 64}
    states = [
        run_steps(make_trainer(tiny_data, **choices, recompute_activations=flag), 1).state_dict()
        for flag in (False, True)
    ]
    assert_identical(*states)


def test_bfloat16_kernels_match_float32_on_daformer(tiny_data):
    choices = {"model": {"name": "daformer", "pretrained": False}, "source_steps": 0, "crop": 64}
    trainers = [make_trainer(tiny_data, **choices, precision=p) for p in ("float32", "bfloat16")]
    plain, fast = (
        compute_gradient(trainer, [trainer.sample_step(None, 0)]) for trainer in trainers
    )
    assert torch.cosine_similarity(plain, fast, 0) > 0.97


def test_adapters_freeze_the_backbone(tiny_data):
    model = {"name": "vit_tiny_patch16_224", "pretrained": False, "adapter_rank": 2}
    trainer = make_trainer(tiny_data, model=model, retention="squall")
    before = copy.deepcopy(trainer.student.encoder.state_dict())
    after = run_steps(trainer, 3).student.encoder.state_dict()
    changed = {name.rpartition(".")[2] for name in after if not after[name].equal(before[name])}
    assert changed == {"up", "down"}


def test_source_free_step_samples_no_source_crop(tiny_data):
    result = make_trainer(tiny_data, source_free=True).train_step(None)
    assert list(result.step.batch) == ["target"]
    assert set(result.losses) == {"mix", "masked"}


class SyncRecorder(TorchDispatchMode):
    """Records operations that would synchronise a GPU with the host."""

    def __init__(self):
        super().__init__()
        self.operations = set()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        by_mask = operation is torch.ops.aten.index.Tensor and any(
            index is not None and index.dtype == torch.bool for index in arguments[1]
        )
        if by_mask or re.search("local_scalar|nonzero|unique|bincount|masked_sel", str(operation)):
            self.operations.add(str(operation))
        return operation(*arguments, **options or {})


@pytest.mark.parametrize("retention", RETENTIONS.entries)
def test_step_has_no_device_synchronisation(tiny_data, retention):
    trainer = run_steps(make_trainer(tiny_data, retention=retention), 7)
    with SyncRecorder() as recorder:
        trainer.train_step(np.arange(11))
    assert not recorder.operations
