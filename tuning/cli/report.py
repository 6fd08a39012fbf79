"""The `squall report` command."""

from argparse import Namespace

from ..report.filters import RunFilter
from ..report.publish import publish_report


def main(options: Namespace) -> None:
    run_filter = RunFilter(options.only, options.exclude)
    publish_report(options.directory, options.out, options.baseline, run_filter, options.names)
