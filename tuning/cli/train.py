"""The `squall train` command."""

from argparse import Namespace

from ..api import train


def main(options: Namespace) -> None:
    train(options.config, options.out, options.overrides)
