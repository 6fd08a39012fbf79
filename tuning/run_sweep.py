"""The script `python tuning/run_sweep.py [CONFIG]`, equivalent to `squall sweep [CONFIG]`."""

import sys

if __name__ == "__main__":
    try:
        from squall.tuning.cli import main
    except ModuleNotFoundError:
        sys.exit("Squall is not installed for this Python: run `make sweep`, or `pip install -e .`")
    sys.exit(main(["sweep", *sys.argv[1:]]))
