"""Each speed-up must reproduce the plain step's gradient. These tests run on a CPU."""

import copy
import threading
from dataclasses import replace

import pytest
import torch

from squall.trainers.acceleration import compilation, cuda_graphs
from squall.trainers.acceleration.compilation import CompilePolicy, DryStepResult
from squall.trainers.training import executor, step_loader
from support import TINY, assert_identical, make_trainer, run_step_and_get_gradient

# Like DAFormer, this model has BatchNorm in the decoder but not in the encoder.
TRANSFORMER = {"name": "vit_tiny_patch16_224", "pretrained": False, "decoder_width": 8}


def record_calls(module):
    calls = []
    module.register_forward_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.parametrize(
    ("changes", "passes"),
    [({}, 1), ({"batch_norm": "batch"}, 3), ({"batch_norm": "batch", "model": TRANSFORMER}, 1)],
)
def test_batched_views_are_normalised_separately(tiny_data, changes, passes):
    changes = changes | {"precision": "float32"}
    unbatched, batched = (make_trainer(tiny_data, **changes, batch_views=x) for x in (False, True))
    calls = record_calls(next(m for m in batched.student.modules() if hasattr(m, "kernel_size")))
    torch.testing.assert_close(
        run_step_and_get_gradient(batched),
        run_step_and_get_gradient(unbatched),
        atol=1e-5,
        rtol=1e-3,
    )
    # The feature distance's anchor network is a copy of the student, including the hook.
    assert len(calls) == passes + 1
    torch.testing.assert_close(*(dict(t.student.named_buffers()) for t in (unbatched, batched)))


@pytest.mark.parametrize("batch_norm", ["frozen", "batch"])
def test_out_of_memory_retry_matches_unbatched_step(tiny_data, batch_norm):
    plain, limited = (
        make_trainer(tiny_data, batch_norm=batch_norm, batch_views=flag) for flag in (False, True)
    )
    errors = [torch.OutOfMemoryError()]

    def raise_once(*_):
        if errors:
            raise errors.pop()

    # The classifier runs after every BatchNorm layer has updated its running statistics.
    limited.student.classifier.register_forward_pre_hook(raise_once)
    assert_identical(run_step_and_get_gradient(limited), run_step_and_get_gradient(plain))
    assert_identical(limited.state_dict(), plain.state_dict())
    assert not errors and not limited.executor.plan.batch_views


def test_plan_is_applied_once_per_stage(tiny_data, monkeypatch):
    plans, apply_plan = [], executor.apply_execution_plan
    monkeypatch.setattr(
        executor, "apply_execution_plan", lambda *args: plans.append(args[0]) or apply_plan(*args)
    )
    trainer = make_trainer(tiny_data)
    for _ in range(3):
        trainer.train_step(None)
    assert plans == [trainer.executor.plan]
    assert "extract" not in vars(trainer.student)


def test_inference_falls_back_when_capture_fails(tiny_data, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_CapturedGraph", None)
    trainer, images = make_trainer(tiny_data), torch.rand(2, 3, 32, 32)
    trainer.executor.plan = replace(trainer.executor.plan, cuda_graphs=True)
    output = trainer.executor.run_inference(trainer.student.eval(), images)
    assert output.logits.equal(trainer.student(images).logits)
    assert not trainer.executor._use_inference_graphs


@pytest.mark.parametrize("batches", [1, 2])
def test_low_precision_weights_match_autocast(tiny_data, batches):
    changes = {"precision": "bfloat16", "accumulated_batches": batches}
    plain, fast = (make_trainer(tiny_data, **changes) for _ in range(2))
    fast.executor.plan = replace(fast.executor.plan, low_precision_weights=True)
    dtypes = set()
    fast.student.classifier.register_forward_hook(lambda layer, *_: dtypes.add(layer.weight.dtype))
    for _ in range(2):
        expected = run_step_and_get_gradient(plain)
        assert (run_step_and_get_gradient(fast) - expected).norm() < 0.05 * expected.norm()
    assert dtypes == {torch.bfloat16}
    assert {p.dtype for p in fast.student.parameters()} == {torch.float32}


def test_crops_are_prefetched_on_worker_threads(tiny_data, monkeypatch):
    threads, sample_crops = set(), step_loader.sample_host_crops

    def record_thread(*arguments, **options):
        threads.add(threading.current_thread())
        return sample_crops(*arguments, **options)

    monkeypatch.setattr(step_loader, "sample_host_crops", record_thread)
    trainer = make_trainer(tiny_data)
    batches = [trainer.train_step(None).step.batch for _ in range(2)]
    assert threads and threading.current_thread() not in threads
    assert_identical(batches[1], make_trainer(tiny_data).sample_step(None, 1).batch)


def test_dry_step_changes_no_state(tiny_data):
    trainer = make_trainer(tiny_data, batch_norm="batch")
    trainer.train_step(None)
    before = copy.deepcopy(trainer.state_dict())
    assert trainer.executor.run_dry_step(trainer.sample_step(None, 1), False).gradient.any()
    assert_identical(trainer.state_dict(), before)
    assert not any(p.grad.any() for p in trainer.student.parameters())


@pytest.mark.parametrize(
    ("steps", "compile_seconds", "compiled_step", "gradient", "enabled", "reason"),
    [
        (3600, 1, 0.5, [1, 0], False, "too short"),
        (20_000, 100, 0.5, [1, 0], True, "0.5 s instead of 1 s"),
        (20_000, 12_000, 0.5, [1, 0], False, "not amortise"),
        (20_000, 100, 0.5, [1, 1], False, "differs"),
        (20_000, 100, 0.5, None, False, "failed with TypeError"),
    ],
)
def test_auto_compiles_only_if_correct_and_faster(
    monkeypatch, steps, compile_seconds, compiled_step, gradient, enabled, reason
):
    clock, delays = [0.0], [compile_seconds]
    monkeypatch.setattr(compilation, "perf_counter", lambda: clock[0])

    def run_dry_step(compiled):
        clock[0] += 1 if not compiled else delays.pop() if delays else compiled_step
        return DryStepResult(1.0, torch.Tensor([1, 0] if not compiled else [*gradient]))

    policy = CompilePolicy("auto", on_gpu=False)
    for _ in range(6):
        clock[0] += 1
        policy.update_decision(run_dry_step, steps)
    assert policy.enabled == enabled and reason in str(policy)
    resumed = CompilePolicy("auto", on_gpu=False)
    resumed.load_state_dict(policy.state_dict())
    resumed.update_decision(None, 1)
    assert resumed.enabled == enabled and str(resumed) == str(policy)


@pytest.mark.slow
def test_compiled_step_matches_eager_step(tiny_data):
    changes = {"method": TINY["method"] | {"name": "dacs"}, "precision": "float32"}
    eager, compiled = (make_trainer(tiny_data, **changes, compile=x) for x in (False, True))
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    torch.testing.assert_close(
        run_step_and_get_gradient(compiled), run_step_and_get_gradient(eager), atol=1e-4, rtol=1e-2
    )
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 3
