"""The `squall select` command, and its Python call."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from pandas import DataFrame

from ...trainers.core.errors import InputError
from ...trainers.core.uris import resolve_location
from ..selection.rounds import select_round
from .remote_arguments import open_remote_arguments


def main(options: Namespace) -> None:
    select_round(options.model, options.images, options.count, options.out, options.overrides)


def select(
    model: str | Path,
    images: str | Path,
    count: int = 10,
    out: str | Path | None = None,
    overrides: Sequence[str] = (),
) -> DataFrame:
    """Add the `count` frames of `images` that are most worth labelling to `out`.

    `overrides` are `key=value` strings. Return the new rows of `selection.csv`.
    """
    if not isinstance(count, int) or count < 1:
        raise InputError(f"count: expected a positive integer, not {count!r}")
    paths = {"images": resolve_location(images), "out": out and resolve_location(out)}
    with open_remote_arguments(options := Namespace(command="select", model=str(model), **paths)):
        return select_round(options.model, options.images, count, options.out, overrides)
