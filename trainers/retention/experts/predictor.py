"""Prediction with one expert for each domain, routed by the input image."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...inference.predictor import GENERAL_EXPERT, Predictor
from ...inference.router import MAX_DISTANCE, Router, decode_name, encode_name
from ...models import Segmenter
from ...models.copies import copy_with_overrides
from ...models.norms import copy_running_stats
from ..base import RetentionState
from .low_rank import expand_delta

CLEAR_EXPERT, FIRST_TARGET_EXPERT = 1, 2
# Differences of −2·log-likelihood.
_BLEND_MARGIN, _ADVERSE_MARGIN, _LOW_CONTRAST_PENALTY = 6.0, 2.0, 4.0
_MILD_STRENGTH = 0.6


def build_predictor(
    network: Segmenter, memory: RetentionState, domains: Sequence[str] = ()
) -> Predictor:
    if "experts" in memory:
        return RoutedPredictor(network, add_expert_names(memory, domains))
    if "logit_offsets" in memory:
        network = copy_with_overrides(network, {"logit_offsets": memory["logit_offsets"]})
    return Predictor(network)


class RoutedPredictor(Predictor):
    """The source-trained `network` with the experts in `memory`, which has these keys:

    - `changes`: weight deltas from `network`, by key.
    - `experts`: by index, the key of the expert's delta (`stage`), its BatchNorm `statistics`, and
      the `signature` and `name` of its domain. The general expert has no domain.
    - `other_cameras`: a second, broader signature of the clear expert.
    - `descriptor_shifts`: the result of `compute_descriptor_shifts` for the source images.
    - `blends`: present if two experts may be blended.
    """

    def __init__(self, network: Segmenter, memory: RetentionState) -> None:
        super().__init__(network)
        self.deltas: dict[str, Any] = memory.get("changes", {})
        self.experts = list_experts(memory)
        self.delta_keys = [str(int(expert["stage"])) for expert in self.experts]
        domains = [decode_name(expert["name"]) for expert in self.experts[FIRST_TARGET_EXPERT:]]
        self.expert_names = _deduplicate_names(["general", "clear", *domains])
        self.expert_domains = dict(zip(self.expert_names[1:], [None, *domains], strict=True))

        indices = [index for index, expert in enumerate(self.experts) if "signature" in expert]
        signatures = [self.experts[index]["signature"] for index in indices]
        cameras = [memory["other_cameras"]] if "other_cameras" in memory else []
        clear = (cameras or signatures)[0]
        shifts = list(memory.get("descriptor_shifts", ()))
        shifts += [_MILD_STRENGTH * shift for shift in shifts[1:]]
        simulated = [clear | {"mean": clear["mean"] + shift} for shift in shifts]
        self.router = Router(signatures, cameras + simulated)
        self._blend_margin = _BLEND_MARGIN if "blends" in memory else 0.0
        self._one_hot = torch.eye(len(self.experts), device=self.device)
        self._signature_experts = self._one_hot[indices + [CLEAR_EXPERT] * len(cameras)]

    def compute_routing_weights(self, image: Tensor) -> Tensor:
        """Select the most likely domain's expert, or blend the top two equally.

        The general expert takes an image that is far from all domains, or that would be routed to
        the clear expert but matches a simulated adverse condition better.
        """
        costs, distances = self.router(image)
        signature_count = len(self._signature_experts)
        order = costs[:signature_count].argsort()
        first, second = order[:1], order[:2][-1:]
        cost, distance = costs.index_select(0, first), distances.index_select(0, first)
        # The margin grows with the distance, at which likelihood differences are less reliable.
        margin = self._blend_margin * distance.clamp_min(1)
        second = torch.where(costs.index_select(0, second) - cost < margin, second, first)
        top_experts = self._signature_experts.index_select(0, torch.cat([first, second]))
        is_unseen = distance > MAX_DISTANCE
        if len(simulated_costs := costs[signature_count:]):
            clear_cost = cost.minimum(simulated_costs[0] + _LOW_CONTRAST_PENALTY)
            is_adverse = simulated_costs[1:].min() + _ADVERSE_MARGIN < clear_cost
            is_unseen = is_unseen | (is_adverse & (top_experts[0, CLEAR_EXPERT] > 0))
        return torch.where(is_unseen, self._one_hot[GENERAL_EXPERT], top_experts.mean(0))

    def blend_tensors(self, weights: Mapping[int, float | Tensor]) -> dict[str, Tensor]:
        base = dict(self.network.named_parameters())
        buffers = copy_running_stats(self.network) | {"logit_offsets": self.network.logit_offsets}
        tensors: dict[str, Tensor] = {}
        for index, weight in weights.items():
            for name, delta in self.deltas.get(self.delta_keys[index], {}).items():
                scaled_delta = expand_delta(delta, base[name], weight)
                tensors[name] = tensors.get(name, base[name]) + scaled_delta
            for name, buffer in (buffers | self.experts[index].get("statistics", {})).items():
                tensors[name] = tensors.get(name, 0) + weight * buffer
        return {name: tensor.detach() for name, tensor in tensors.items()}


def list_experts(memory: RetentionState) -> list[RetentionState]:
    experts = memory.get("experts", {})
    return [experts[str(index)] for index in range(len(experts))]


def add_expert_names(memory: RetentionState, domains: Sequence[str]) -> RetentionState:
    """Infer the expert names that formats 1 and 2 did not store from the model's `domains`.

    With fewer experts than `domains`, the first domains were learned without experts. With more,
    the experts whose signatures are closest to an earlier one repeat that expert's domain.
    """
    experts = list_experts(memory)[FIRST_TARGET_EXPERT:]
    if all("name" in expert for expert in experts):
        return memory
    means = torch.stack([expert["signature"]["mean"] for expert in experts])
    distances = (means[:, None] - means).norm(dim=2)
    nearest = {index: distances[index, :index].min(0) for index in range(1, len(experts))}
    repeat_count = max(0, len(experts) - len(domains))
    repeats = sorted(nearest, key=lambda index: float(nearest[index].values))[:repeat_count]
    new_names = map(encode_name, domains[-len(experts) :])
    names: list[Tensor] = []
    named_experts = dict(memory["experts"])
    for index, expert in enumerate(experts):
        names.append(names[nearest[index].indices] if index in repeats else next(new_names))
        named_experts[str(FIRST_TARGET_EXPERT + index)] = {"name": names[-1]} | expert
    return memory | {"experts": named_experts}


def _deduplicate_names(names: list[str]) -> tuple[str, ...]:
    """Append the index to a target named like a built-in expert, or repeated by a later one."""
    for index in range(FIRST_TARGET_EXPERT, len(names)):
        while names.count(names[index]) > 1:
            names[index] += f"-{index}"
    return tuple(names)
