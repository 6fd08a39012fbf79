"""Tables as CSV, with user-supplied names escaped for spreadsheets."""

import csv
import io

from .tables import Cell, Estimate, Table

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def to_csv(table: Table) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(_format_csv_cell, row) for row in table.lines)
    # The byte order mark makes Excel decode the file as UTF-8.
    return "\ufeff" + buffer.getvalue()


def _format_csv_cell(cell: Cell) -> Cell:
    if isinstance(cell, str):
        return f"'{cell}" if cell.lstrip(" ").startswith(_FORMULA_PREFIXES) else cell
    value = cell.mean if isinstance(cell, Estimate) else cell
    return round(value, 3) if isinstance(value, float) else value
