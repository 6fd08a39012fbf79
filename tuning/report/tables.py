"""The table type that the terminal, CSV, LaTeX and HTML outputs share."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .intervals import Difference


class Estimate(NamedTuple):
    """A mean over seeds, and their standard deviation if there are at least two."""

    mean: float
    deviation: float | None = None


type Cell = str | int | float | Estimate | Difference | None


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[Cell]]

    @property
    def lines(self) -> list[Sequence[Cell]]:
        return [self.header, *self.rows]

    def is_numeric(self, column_index: int) -> bool:
        return not any(isinstance(row[column_index], str) for row in self.rows)

    def select_columns(self, indices: Sequence[int]) -> Table:
        rows = [[row[index] for index in indices] for row in self.rows]
        return Table(self.title, [self.header[index] for index in indices], rows)

    def drop_empty_columns(self) -> Table:
        """Return a copy without empty columns, and without rows if only one column remains."""
        indices = range(len(self.header))
        retained = [i for i in indices if any(row[i] not in (None, "") for row in self.rows)]
        table = self.select_columns(retained)
        return table if len(retained) > 1 else table._replace(rows=[])


def format_cell(cell: Cell) -> str:
    if cell is None:
        return "n/a"
    value = cell.mean if isinstance(cell, Estimate) else cell
    return f"{value:z.1f}" if isinstance(value, float) else str(value)


def split_evenly[T](items: Sequence[T], max_size: int) -> list[tuple[T, ...]]:
    """Split `items` into the fewest batches of at most `max_size`, with similar sizes."""
    batch_count = math.ceil(len(items) / max(1, max_size))
    bounds = [
        math.ceil(len(items) * index / max(1, batch_count)) for index in range(batch_count + 1)
    ]
    return [tuple(items[start:end]) for start, end in pairwise(bounds)]
