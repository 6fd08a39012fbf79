"""Progress output for slow reads: a bar on a terminal, and plain lines otherwise."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

_INITIAL_DELAY_SECONDS, _SECONDS_PER_LINE = 1, 10


@contextmanager
def track_progress(title: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield a callback that takes the completed amount. Print nothing in the first second."""
    bar = Progress(console=Console(stderr=True), transient=True)
    task = bar.add_task(escape(title), total=total or None)
    next_output_time = time.monotonic() + _INITIAL_DELAY_SECONDS

    def update_progress(completed: float) -> None:
        nonlocal next_output_time
        bar.update(task, completed=completed)
        if time.monotonic() < next_output_time:
            return
        next_output_time = time.monotonic() + _SECONDS_PER_LINE
        if bar.console.is_terminal:
            bar.start()
        else:
            amount = f"{min(1, completed / total):.0%}" if total else f"{completed:,.0f}"
            print(f"{title}: {amount}", file=sys.stderr, flush=True)

    try:
        yield update_progress
    finally:
        if bar.live.is_started:
            bar.stop()
