"""The command-line interface. Command modules are imported lazily, to keep `--help` fast."""

import logging
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import FrameType

from ...trainers.core.errors import FailedError, InputError
from ...trainers.core.uris import sanitize_message
from ..fast_import import import_without_gc
from .parser import build_parser

# A long error message is truncated in the middle, because the last lines contain the remedy.
_HEAD_LINES, _TAIL_LINES = 40, 3


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Return 2 for invalid input, 1 for a failed run, 130 after an interrupt."""
    options = build_parser().parse_args(arguments)
    # Do not change the garbage collector of a host program, which passes `arguments`.
    import_command = import_without_gc if arguments is None else import_module
    try:
        with _enable_info_logging(), _forward_sigterm_to_sigint():
            command = import_command(f".{options.command}", __package__)
            from .remote_arguments import open_remote_arguments

            with open_remote_arguments(options):
                return command.main(options) or 0
    except InputError as error:
        lines = str(error).splitlines()
        if (omitted_count := len(lines) - _HEAD_LINES - _TAIL_LINES) > 1:
            lines[_HEAD_LINES:-_TAIL_LINES] = [f"... and {omitted_count} more"]
        return _report_error("error: " + "\n".join(lines), 2)
    except (FailedError, OSError) as error:
        return _report_error(f"failed: {error}", 1)
    except KeyboardInterrupt:
        return _report_error("interrupted; the same command continues", 130)


@contextmanager
def _enable_info_logging() -> Iterator[None]:
    """Print INFO records, such as the compilation decision; the default level is WARNING."""
    logger, handler = logging.getLogger("squall"), logging.StreamHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def _forward_sigterm_to_sigint() -> Iterator[None]:
    """Handle SIGTERM, which SLURM, Docker and `kill` send, in the same way as Ctrl-C."""

    def forward_signal(_: int, frame: FrameType | None) -> None:
        handler = signal.getsignal(signal.SIGINT)
        (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, frame)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(signal.SIGTERM, forward_signal)
            stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        yield


def _report_error(message: str, exit_code: int) -> int:
    print(f"squall: {sanitize_message(message)}", file=sys.stderr)
    return exit_code
