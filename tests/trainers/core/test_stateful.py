import io
import itertools
import random
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from squall.agents import Transition
from squall.trainers.core.stateful import Stateful


@dataclass(frozen=True, slots=True)
class Point:
    x: float


class Helper:
    count = 0


def restore_state(source, destination):
    torch.save(source.state_dict(), buffer := io.BytesIO())
    destination.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    return destination


@pytest.mark.parametrize(
    "value",
    [
        *(3, 2**100, "text", None, np.float32(2), np.zeros(0), np.eye(2, dtype=bool)[::-1]),
        *(torch.ones(2), {1, 2}, (1, [2.5]), deque([1], 3), Counter("aab"), {(0, 1): {2: 3}}),
        [Transition(np.ones(1), None, np.ones(1), {"stage_ended": True})],
        *(Point(1.5), SimpleNamespace(count=2)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_attribute_is_restored_with_its_type(value, caplog):
    source = Stateful()
    source.value = value
    assert repr(restore_state(source, Stateful()).value) == repr(value)
    assert not caplog.text


def test_networks_optimizers_and_generators_continue_identically(caplog):
    class Learner(Stateful):
        def __init__(self):
            self.networks = [torch.nn.Linear(1, 1)]
            self.bias = torch.zeros(1, requires_grad=True)
            self.optimizer = torch.optim.Adam([self.bias, *self.networks[0].parameters()], 0.1)
            self.generators = np.random.default_rng(), np.random.RandomState(), random.Random()
            self.torch_rng = torch.Generator()
            self.losses = defaultdict(list)

        def train_step(self):
            inputs = torch.rand(1, generator=self.torch_rng)
            target = sum(rng.random() for rng in self.generators)
            loss = (self.networks[0](inputs) + self.bias - target).square()
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            self.losses["mse"].append(loss.item())

    source = Learner()
    source.train_step()
    restored = restore_state(source, Learner())
    for learner in (source, restored) * 3:
        learner.train_step()
    assert restored.losses == source.losses
    assert not caplog.text


def test_container_in_class_body_is_restored():
    source, destination = (type("Agent", (Stateful,), {"history": []})() for _ in range(2))
    source.history.append(1)
    assert restore_state(source, destination).history == [1]


def test_slot_is_restored():
    source, destination = (type("Agent", (Stateful,), {"__slots__": "count"})() for _ in range(2))
    source.count = 3
    assert restore_state(source, destination).count == 3


def test_network_with_a_changed_shape_is_reported_as_lost(caplog):
    source, destination = Stateful(), Stateful()
    source.network, destination.network = torch.nn.Linear(1, 2), torch.nn.Linear(1, 1)
    restore_state(source, destination)
    assert "does not restore network" in caplog.text


def test_warning_names_only_attributes_that_are_lost(caplog):
    class Agent(Stateful):
        excluded_attributes = ("cache",)

        def __init__(self):
            self.path, self.key = Path("data"), lambda value: value
            self.helper, self.counter, self.cache = Helper(), itertools.count(), {}

    source = Agent()
    source.helper.count, source.cache["key"], source.late_network = 1, 1, torch.nn.Linear(1, 1)
    assert restore_state(source, Agent()).cache == {}
    assert "Agent: the checkpoint does not restore helper, counter, late_network, so" in caplog.text


def test_format_2_checkpoint_warns_about_every_attribute(caplog):
    agent = Stateful()
    agent.count = 0
    agent.load_state_dict({})
    assert "does not restore count" in caplog.text
