"""Terminal output of a verdict."""

from pathlib import Path

from ..verdict.record import PREVIEW_DIRECTORY, Verdict
from .terminal import print_table
from .verdict_tables import build_class_table, build_domain_table


def print_verdict(verdict: Verdict | None, directory: Path, by_class: bool = True) -> None:
    """Print the tables and then the reasons of the `verdict` that is stored in `directory`."""
    if verdict is None:
        return
    for domain in verdict.weathers if by_class else ():
        print_table(build_class_table(domain).drop_empty_columns())
    print_table(build_domain_table(verdict).drop_empty_columns())
    for domain in verdict.weathers:
        outcome = "collapsed" if domain.collapsed else domain.label_free_direction
        if domain.has_labels:
            print(f"{domain.name}: {domain.direction}: {domain.reason}")
            print(f"  without labels, {outcome}: {domain.label_free_reason}")
        else:
            print(f"{domain.name}: {outcome}: {domain.reason}")
    for witness in {domain.witness for domain in verdict.weathers} - {None}:
        print(f"The witness is {witness}.")
    print(f"Previews of the predictions are in {directory / PREVIEW_DIRECTORY}")
