"""Reading of a pipe on a thread, so that waiting for a frame does not delay earlier results."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, Queue

# A full queue blocks the writer of the pipe, so the memory is bounded and no frame is dropped.
_QUEUE_LENGTH = 8
_POLL_SECONDS = 0.1
_END = object()


def iterate_bursts[T](items: Iterable[T]) -> Iterator[list[T]]:
    """Yield the items that have arrived since the last yield. Ctrl-C ends the iteration."""
    queue: Queue = Queue(_QUEUE_LENGTH)

    def enqueue_items() -> None:
        try:
            for item in items:
                queue.put(item)
            queue.put(_END)
        except Exception as error:
            queue.put(error)

    # A daemon thread, because a blocking read in FFmpeg cannot be interrupted.
    threading.Thread(target=enqueue_items, daemon=True).start()
    with _catch_first_interrupt() as interrupted:
        while not interrupted.is_set():
            try:
                burst = [queue.get(timeout=_POLL_SECONDS)]
            except Empty:
                continue
            burst += [queue.get() for _ in range(queue.qsize())]
            if isinstance(burst[-1], Exception):
                raise burst[-1]
            if burst[-1] is _END:
                yield burst[:-1]
                return
            yield burst


@contextmanager
def _catch_first_interrupt() -> Iterator[threading.Event]:
    """Yield an event that the first SIGINT sets. A second SIGINT reaches the previous handler."""
    interrupted, previous_handler = threading.Event(), signal.getsignal(signal.SIGINT)

    def handle_interrupt(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, previous_handler)

    # Only the main thread can set a handler.
    with suppress(ValueError):
        signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield interrupted
    finally:
        with suppress(ValueError):
            signal.signal(signal.SIGINT, previous_handler)
