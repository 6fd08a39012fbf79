"""Printing tables to the terminal."""

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from .arms import mark_oracle
from .records import Study
from .stages import build_stage_table
from .tables import Table, format_cell


def print_runs(study: Study) -> None:
    for run in study.finished:
        name = mark_oracle(run.name, [run])
        if (stages := build_stage_table(name, [run]).drop_empty_columns()).rows:
            print_table(stages)
        else:
            print(f"\n{name}: label-free score {format_cell(run.metrics['label_free_score'])}")


def print_table(table: Table) -> None:
    if not table.rows:
        return
    rich_table = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for index, name in enumerate(table.header):
        is_numeric = table.is_numeric(index)
        rich_table.add_column(
            Text(name), justify="right" if is_numeric else "left", overflow="fold"
        )
    for row in table.rows:
        rich_table.add_row(*(Text(format_cell(cell)) for cell in row))
    # Do not wrap redirected output.
    console = Console() if Console().is_terminal else Console(width=400)
    console.print(Text(f"\n{table.title}", "bold"))
    console.print(rich_table)
