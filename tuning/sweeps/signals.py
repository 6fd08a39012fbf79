"""Signal handling for a clean shutdown on SIGINT. The commands treat SIGTERM as SIGINT."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def preserve_sigterm_handler() -> Iterator[None]:
    """Restore the SIGTERM handler, which Ray replaces on startup and removes on shutdown."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if _is_main_thread() and handler is not None:
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def defer_interrupt() -> Iterator[threading.Event]:
    """Set the yielded event on SIGINT, and raise on exit. A second SIGINT raises immediately."""
    interrupted = threading.Event()
    if not _is_main_thread() or signal.getsignal(signal.SIGINT) != signal.default_int_handler:
        yield interrupted
        return

    def record_interrupt(*_: Any) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        interrupted.set()

    signal.signal(signal.SIGINT, record_interrupt)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # This also replaces the errors of Ray processes that received the same signal.
        if interrupted.is_set():
            raise KeyboardInterrupt


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
