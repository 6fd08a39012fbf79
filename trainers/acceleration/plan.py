"""The execution plan of a stage: which speed-ups its steps use, and how they are applied."""

from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import torch

from ..distributed.process_group import is_data_parallel
from ..methods import Method
from ..models import Segmenter
from .cuda_graphs import GraphedForward
from .low_precision import LowPrecisionWeights
from .patching import AttributePatch, get_forward_targets

# `fallback_random` keeps the eager dropout masks, so that the two modes can be compared.
_compile_function = partial(torch.compile, dynamic=False, options={"fallback_random": True})


@dataclass(frozen=True)
class ExecutionPlan:
    dtype: torch.dtype
    """The autocast dtype. float16 implies loss scaling."""
    low_precision_weights: bool
    compile: bool
    cuda_graphs: bool
    batch_views: bool
    data_parallel: bool


class AppliedPlan(NamedTuple):
    patches: list[AttributePatch]
    """Active only during a step, so that scoring, copies and checkpoints see plain networks."""
    weights: LowPrecisionWeights
    graphs: list[GraphedForward]


def create_execution_plan(
    student: Segmenter, compile: bool, cuda_graphs: bool, batch_views: bool | Literal["auto"]
) -> ExecutionPlan:
    """Resolve the config's switches for the student's device and the worker count."""
    on_gpu, data_parallel = student.mean.is_cuda, is_data_parallel()
    # A CUDA graph can contain neither activation checkpointing nor a collective operation.
    is_capturable = on_gpu and not student.uses_checkpointing and not data_parallel
    return ExecutionPlan(
        student.compute_dtype,
        # The copies save kernel launches. On a CPU they would only cost memory.
        low_precision_weights=on_gpu and student.compute_dtype != torch.float32,
        compile=compile,
        cuda_graphs=cuda_graphs and is_capturable,
        batch_views=is_capturable if batch_views == "auto" else batch_views,
        data_parallel=data_parallel,
    )


def apply_execution_plan(plan: ExecutionPlan, method: Method) -> AppliedPlan:
    """Wrap each encoder and decoder pass: compilation innermost, then a CUDA graph."""
    networks, graphs = method.networks(), []
    method.batch_views = plan.batch_views
    weights = LowPrecisionWeights(networks if plan.low_precision_weights else [], plan.dtype)
    patches = list(weights.patches)
    compile_function = _compile_function if plan.compile else lambda function: function
    for name in method.compilable_methods:
        patches.append(AttributePatch(vars(method), name, compile_function(getattr(method, name))))
    for module, name in get_forward_targets(networks):
        forward = compile_function(getattr(module, name))
        if plan.cuda_graphs and list(module.parameters()):
            graphs.append(forward := GraphedForward(module, forward))
        patches.append(AttributePatch(vars(module), name, forward))
    return AppliedPlan(patches, weights, graphs)
