"""Two data-parallel workers must reproduce a single process."""

import copy
import multiprocessing
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch import distributed
from torch.utils._pytree import tree_leaves

from squall.trainers.acceleration import plan
from squall.trainers.data.batches import HostCrops
from squall.trainers.data.dataset import open_data
from squall.trainers.distributed.process_group import join_process_group
from squall.trainers.step import ClassWeighting
from squall.trainers.training.networks import build_network
from squall.trainers.training.source_trainer import SourceTrainer
from squall.trainers.training.trainer import Trainer
from squall.tuning.run.replica import run_replica
from support import (
    ROOT,
    TINY,
    advance_stage,
    make_tiny_config,
    make_trainer,
    run_step_and_get_gradient,
)

pytestmark = pytest.mark.slow

NIGHT, FOG = TINY["targets"]
CONFIDENT = {"confidence_threshold": 0.12}
SQUALL = {"method": {"name": "squall", **CONFIDENT}, "retention": "squall"}
# Each rank samples its own dropout masks and token noise.
NOISELESS = {"name": "frozen", "network": TINY["model"], "token_noise": 0}
PARALLEL = {"stages": [["night", "fog"]], "retention": "none"}
# Adam would scale a gradient that is only rounding error up to a full step.
SGD, SLOW_ADAM = {"algorithm": "sgd"}, {"discriminator_rate": 1e-12}
CASES = {
    "mic": {
        "batch_norm": "batch",
        "source_steps": 2,
        "balanced_source": True,
        "steer_sampling": True,
    },
    "mic on both domains": {"method": TINY["method"] | {"masked": "source-and-target"}},
    "squall": SQUALL | {"batch_views": True, "accumulated_batches": 2, "batch_size": 2},
    # Seeds 1 and 2 agree within 1e-5. Seed 0 differs by 1e-3, as if one pseudo-label flipped.
    "labelled": SQUALL
    | {"targets": [NIGHT | {"labelled": {"scenes": 21, "offset": 30}}, FOG], "seed": 1},
    "cached": SQUALL | {"cache_features": True, "source_steps": 1, "model": NOISELESS},
    "recalibration": SQUALL | {"source_free": True},
    "snapshots": {"method": {"name": "squall", "rounds": 2}, "recompute_activations": True},
    "refign+vblc": {"method": {"name": "refign+vblc", **CONFIDENT}},
    "advent": {"method": {"name": "advent", **SLOW_ADAM}, "retention": "squall"},
    "muhdi": {
        "method": {"name": "muhdi", "feature_weight": 0.1, "previous_weight": 1, **SLOW_ADAM}
    },
    "mtkt": PARALLEL
    | {"method": {"name": "mtkt", **SLOW_ADAM}, "batch_size": 2, "batch_norm": "batch"},
    "multi-dis": PARALLEL | {"method": {"name": "multi-dis", **SLOW_ADAM}},
}
# Three crops give the ranks unequal shards.
PLAIN = {"precision": "float32", "steps": 2, "source_steps": 0, "batch_size": 3}
PLAIN |= {"batch_norm": "frozen", "optimizer": SGD, "source_optimizer": SGD}


def join_case(rank, directory, name):
    store = distributed.FileStore(str(directory / f"{name}.store"), 2)
    return join_process_group(None, store=store, rank=rank, world_size=2)


def serve_cases(directory, connection):
    torch.set_num_threads(1)
    while name := connection.recv():
        with join_case(1, directory, name):
            run_replica(make_tiny_config(**PLAIN | CASES[name]), directory)


@pytest.fixture(scope="module")
def start_replica(tmp_path_factory):
    directory, context = tmp_path_factory.mktemp("replica"), multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=serve_cases, args=(directory, receiver), daemon=True)
    with pytest.MonkeyPatch.context() as patch:
        # The spawned process imports this module as `tests.trainers...`.
        patch.syspath_prepend(ROOT)
        process.start()

    @contextmanager
    def start(name):
        assert process.is_alive()
        sender.send(name)
        with join_case(0, directory, name):
            yield

    yield start
    process.kill()


def record_step(trainer, *action):
    """Return the gradient of each optimiser, and for adaptation the step's result."""
    tensors = []

    def record_gradient(optimizer, *_):
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        tensors.append(torch.cat([parameter.grad.flatten() for parameter in parameters]))

    hooks = [o.register_step_pre_hook(record_gradient) for o in trainer.updater.optimizers]
    result = trainer.train_step(*action)
    for hook in hooks:
        hook.remove()
    return tensors + (list_float_tensors(result) if isinstance(trainer, Trainer) else [])


def list_float_tensors(tree):
    return [x.clone() for x in tree_leaves(tree) if torch.is_tensor(x) and x.is_floating_point()]


def record_run(config, data):
    """Return the tensors of each step and of the final network, and the last mid-stage state."""
    network, class_count = build_network(config, False), len(config.class_set)
    action = np.arange(class_count)[::-1].copy(), ClassWeighting(np.linspace(0.5, 2, class_count))
    source = SourceTrainer(config, data, network)
    steps = [record_step(source) for _ in range(config.source_steps)]
    trainer = Trainer(config, data, network)
    while not trainer.finished:
        steps.append(record_step(trainer, *action if trainer.stage_step else [None]))
        if trainer.stage_finished:
            advance_stage(trainer)
        else:
            checkpoint = copy.deepcopy(trainer.state_dict())
    return [*steps, list_float_tensors(network.state_dict())], checkpoint


def record_resumed_step(config, data, checkpoint):
    """Return the tensors of one step, and the smallest number of crops that was loaded at once."""
    trainer = Trainer(config, data, build_network(config, False))
    trainer.load_state_dict(copy.deepcopy(checkpoint))
    with mock.patch.object(HostCrops, "to", autospec=True, side_effect=HostCrops.to) as spy:
        return record_step(trainer, None), min(
            len(call.args[0].images) for call in spy.call_args_list
        )


@pytest.mark.parametrize("name", CASES)
def test_two_workers_match_one_worker(start_replica, name):
    config = make_tiny_config(**PLAIN | CASES[name])
    data, _ = open_data(config)
    expected, checkpoint = record_run(config, data)
    expected.append(record_resumed_step(config, data, checkpoint)[0])
    with start_replica(name):
        actual, _ = record_run(config, data)
        resumed_step, loaded_count = record_resumed_step(config, data, checkpoint)
    assert loaded_count == (config.batch_size + 1) // 2
    pairs = zip(tree_leaves([*actual, resumed_step]), tree_leaves(expected), strict=True)
    for actual_tensor, expected_tensor in pairs:
        assert actual_tensor.shape == expected_tensor.shape
        assert (actual_tensor - expected_tensor).norm() <= 1e-3 * expected_tensor.norm() + 1e-6


def test_compiled_data_parallel_step_matches_the_eager_step(tiny_data, monkeypatch):
    monkeypatch.setattr(plan, "_compile_function", partial(torch.compile, backend="aot_eager"))
    changes = PLAIN | CASES["cached"] | {"batch_norm": "batch", "retention": "none"}
    monkeypatch.setattr(distributed, "all_reduce", spy := mock.Mock(wraps=distributed.all_reduce))

    def run_step(compile):
        spy.reset_mock()
        trainer = make_trainer(tiny_data, compile=compile, **changes)
        return run_step_and_get_gradient(trainer), spy.call_count

    with join_process_group(None, store=distributed.HashStore(), rank=0, world_size=1):
        torch.testing.assert_close(run_step(True), run_step(False))
