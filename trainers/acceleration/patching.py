"""Temporary replacement of module attributes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn

from ..models import Segmenter


class AttributePatch(NamedTuple):
    namespace: dict[str, Any]
    """An object's `__dict__`, or a module's `_parameters` or `_buffers`."""
    name: str
    value: Any


@contextmanager
def patch_attributes(patches: Sequence[AttributePatch]) -> Iterator[None]:
    """Set each patch's value on entry, and restore the previous value on exit."""
    originals = [(namespace, name, namespace.get(name)) for namespace, name, _ in patches]
    for namespace, name, value in patches:
        namespace[name] = value
    try:
        yield
    finally:
        for namespace, name, value in originals:
            if value is None:
                namespace.pop(name, None)
            else:
                namespace[name] = value


def get_forward_targets(networks: Sequence[Segmenter]) -> list[tuple[nn.Module, str]]:
    """Return (module, method name) for the encoder pass and the decoder pass of each network."""
    return [
        target
        for module in nn.ModuleList(networks).modules()
        if isinstance(module, Segmenter) and hasattr(module, "decoder")
        for target in ((module, "extract"), (module.decoder, "forward"))
    ]
