"""The `squall sweep` command."""

from argparse import Namespace

from ..api import sweep


def main(options: Namespace) -> None:
    sweep(options.config, options.out, options.overrides, options.address)
