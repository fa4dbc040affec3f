"""Turning SIGTERM and Ctrl-C into a request, so that the loop can save first."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupted(KeyboardInterrupt):
    """Training stopped on a signal, after saving a checkpoint."""


@contextmanager
def stop_request() -> Iterator[threading.Event]:
    requested = threading.Event()
    # Python delivers signals to the main thread only.
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda *_: requested.set()) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
