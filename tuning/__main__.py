"""The entry point of `python -m squall.tuning`, equivalent to `squall`."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())
