"""CUDA graphs for encoder and decoder passes: one launch for forward, and one for backward.

At a batch size of 2, a GPU finishes a kernel before Python can launch the next one.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..models.norms import get_batch_norms
from .patching import AttributePatch, patch_attributes

Gradients = Sequence[Tensor | None]


def has_memory_headroom() -> bool:
    """Return whether free GPU memory, which scoring needs, is at least half the graphs' pools."""
    torch.cuda.empty_cache()
    pool_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return torch.cuda.mem_get_info()[0] >= pool_bytes / 2


class GraphedForward:
    """Replays `forward` from graphs captured on first use. Weights may only change in place."""

    def __init__(self, module: nn.Module, forward: Callable[[Any], Any]) -> None:
        self.module, self.forward = module, forward
        self.norms = get_batch_norms(module)
        self.graphs: dict[Hashable, list[_CapturedGraph]] = defaultdict(list)

    def __call__(self, batch: Any) -> Any:
        inputs, spec = tree_flatten(batch)
        cache_key = (
            torch.is_grad_enabled(),
            self.module.training,
            *((tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in inputs),
            *((norm.training, norm.momentum) for norm in self.norms),
        )
        # A graph stores one pass's activations, so passes that share a backward need one each.
        graph = next((g for g in self.graphs[cache_key] if not g.awaits_backward), None)
        if graph is None:
            graph = _CapturedGraph(
                self.module, lambda tensors: self.forward(tree_unflatten(tensors, spec)), inputs
            )
            self.graphs[cache_key].append(graph)
        return tree_unflatten(_Replay.apply(graph, *inputs, *graph.parameters), graph.output_spec)

    def release_graphs(self) -> None:
        """Mark all graphs as reusable, including those whose backward was never run."""
        for graphs in self.graphs.values():
            for graph in graphs:
                graph.awaits_backward = False


class _CapturedGraph:
    """Unlike `torch.cuda.make_graphed_callables`, the warm-up leaves BatchNorm buffers intact."""

    def __init__(
        self, module: nn.Module, forward: Callable[[list[Tensor]], Any], inputs: list[Tensor]
    ) -> None:
        self.awaits_backward = False
        self.inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        # The parameters may already be in this step's autograd graph, which is on another stream.
        aliases: dict[Tensor, Tensor] = {
            p: nn.Parameter(p.detach()) for p in module.parameters() if p.requires_grad
        }
        leaves = [*self.inputs, *aliases.values()]
        # Autocast would free its cached casts while the graph still reads them.
        uncached_autocast = torch.autocast(
            "cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False
        )
        with _replace_tensors(module, "_parameters", aliases), uncached_autocast:
            with _isolate_warm_up(module):
                for guard in nullcontext(), _forbid_synchronisation():
                    with guard:
                        outputs = tree_flatten(forward(self.inputs))[0]
                        self.grad_outputs = [torch.zeros_like(output) for output in outputs]
                        _compute_gradients(outputs, self.grad_outputs, leaves)
                        del outputs
            with _capture_graph(self.forward):
                outputs, self.output_spec = tree_flatten(forward(self.inputs))
        self.requires_grad = [output.requires_grad for output in outputs]
        gradients: Gradients = [None] * len(leaves)
        if any(self.requires_grad):
            with _capture_graph(self.backward, self.forward.pool()):
                gradients = _compute_gradients(outputs, self.grad_outputs, leaves)
        self.outputs = [output.detach() for output in outputs]
        pairs = zip(aliases, gradients[len(inputs) :], strict=True)
        parameter_gradients = {p: gradient for p, gradient in pairs if gradient is not None}
        self.parameters = list(parameter_gradients)
        self.gradients = [*gradients[: len(inputs)], *parameter_gradients.values()]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, graph: _CapturedGraph, *inputs: Tensor) -> tuple[Tensor, ...]:
        context.graph = graph
        for static_input, tensor in zip(graph.inputs, inputs, strict=False):
            static_input.copy_(tensor)
        graph.forward.replay()
        graph.awaits_backward = any(graph.requires_grad)
        # The observation and the reward read some outputs after the next replay overwrites them.
        outputs = tuple(output.clone() for output in graph.outputs)
        pairs = zip(outputs, graph.requires_grad, strict=True)
        context.mark_non_differentiable(*(x for x, requires_grad in pairs if not requires_grad))
        return outputs

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        graph = context.graph
        for static_gradient, gradient in zip(graph.grad_outputs, grad_outputs, strict=True):
            static_gradient.copy_(gradient)
        graph.backward.replay()
        graph.awaits_backward = False
        return None, *graph.gradients


def _compute_gradients(
    outputs: list[Tensor], grad_outputs: list[Tensor], leaves: list[Tensor]
) -> Gradients:
    """Return one gradient per leaf, or `None` for a leaf that `outputs` do not depend on."""
    pairs = [pair for pair in zip(outputs, grad_outputs, strict=True) if pair[0].requires_grad]
    if not pairs:
        return [None] * len(leaves)
    roots, root_gradients = zip(*pairs, strict=True)
    inputs = [leaf for leaf in leaves if leaf.requires_grad]
    with torch.autocast("cuda", enabled=False):
        gradients = iter(torch.autograd.grad(roots, inputs, root_gradients, allow_unused=True))
    return [next(gradients) if leaf.requires_grad else None for leaf in leaves]


def _replace_tensors(module: nn.Module, attribute: str, replacements: dict[Tensor, Tensor]) -> Any:
    """Return a context that replaces tensors in each layer's `_parameters` or `_buffers`."""
    patches = [
        AttributePatch(getattr(layer, attribute), name, replacements[tensor])
        for layer in module.modules()
        for name, tensor in getattr(layer, attribute).items()
        if tensor in replacements
    ]
    return patch_attributes(patches)


@contextmanager
def _isolate_warm_up(module: nn.Module) -> Iterator[None]:
    """Keep the passes that trigger cuDNN's autotuning from changing buffers or RNG state."""
    buffer_copies = {buffer: buffer.clone() for buffer in module.buffers()}
    torch.cuda.synchronize()
    with (
        _replace_tensors(module, "_buffers", buffer_copies),
        torch.random.fork_rng([torch.cuda.current_device()]),
        torch.cuda.stream(_get_capture_stream()),
    ):
        cpu_rng_state = torch.get_rng_state()
        yield
        torch.cuda.synchronize()
        if not torch.get_rng_state().equal(cpu_rng_state):
            raise RuntimeError("the network samples from the CPU's RNG, which a graph would freeze")


@contextmanager
def _forbid_synchronisation() -> Iterator[None]:
    """Raise on a device synchronisation. During capture, one would corrupt the CUDA generator."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)


def _capture_graph(graph: torch.cuda.CUDAGraph, pool: Any = None) -> torch.cuda.graph:
    return torch.cuda.graph(graph, pool, _get_capture_stream(), capture_error_mode="thread_local")


@cache
def _get_capture_stream() -> torch.cuda.Stream:
    """Return the stream that all graphs share, since cuBLAS allocates a workspace per stream."""
    return torch.cuda.Stream()
