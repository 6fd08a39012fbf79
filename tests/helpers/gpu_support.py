"""Settings and assertions for comparing a GPU's trainer with a CPU's."""

from support import TINY, make_trainer, run_step_and_get_gradient

PLAIN = {"precision": "float32", "steps": 2, "optimizer": {"algorithm": "sgd"}}
# A GPU's generator would sample other token noise than a CPU's.
CACHED = {
    "cache_features": True,
    "model": {"name": "frozen", "network": TINY["model"], "token_noise": 0},
}
SEGFORMER = {"name": "segformer", "pretrained": False}
NETWORKS = [
    {"name": "resnet18", "pretrained": False},
    {"name": "daformer", "pretrained": False},
    {"name": "dinov2", "pretrained": False},
    {"name": "deeplabv2", "pretrained": False, "backbone": "resnet10t"},
    {"name": "hrda", "network": SEGFORMER, "detail": 32},
]


def make_cpu_and_gpu_trainers(data, **changes):
    cpu = make_trainer(data, **PLAIN | changes | {"precision": "float32", "compile": False})
    return cpu, make_trainer(data, **PLAIN | changes | {"device": "cuda"})


def assert_relative_error(actual, expected, tolerance):
    assert (actual.cpu() - expected.cpu()).norm() <= tolerance * expected.norm().item()


def assert_steps_match(actual, expected, step_count=1, tolerance=0.05):
    for _ in range(step_count):
        assert_relative_error(*map(run_step_and_get_gradient, (actual, expected)), tolerance)
