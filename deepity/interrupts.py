"""Ctrl-C: holding it back where it would do harm, and letting it stop native code."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from typing import Any, Self, cast

LOOK_SECONDS = 0.05  # on Windows, and for a signal that another thread took, no wait is cut short


def interruptibly(run: Callable[[], None], stop: Callable[[], None]) -> None:
    """Call `run`, which releases the GIL and returns soon after a call of `stop`.

    Python handles signals only in the main thread and between two calls, so that thread waits.
    """
    if threading.current_thread() is not threading.main_thread():
        return run()
    finished = threading.Event()

    def run_and_tell() -> None:
        try:
            run()
        finally:
            finished.set()

    thread = threading.Thread(target=run_and_tell)
    try:
        thread.start()
        while not finished.wait(LOOK_SECONDS):
            pass
    finally:
        stop()
        if thread.is_alive():
            thread.join()


class HeldInterrupt:
    """Within it, a first Ctrl-C only sets `pending`, and is passed on when leaving. A second is
    not held. A program's own handler is left alone."""

    def __init__(self, wanted: bool = True) -> None:
        self._holds = wanted and threading.current_thread() is threading.main_thread()

    def __enter__(self) -> Self:
        self.pending, self._handler = False, cast(Any, signal.getsignal(signal.SIGINT))
        is_default = self._handler is signal.default_int_handler
        self._holds &= is_default or isinstance(self._handler, HeldInterrupt)
        if self._holds:
            signal.signal(signal.SIGINT, self)
        return self

    def __call__(self, *_: Any) -> None:
        if self.pending:
            raise KeyboardInterrupt
        self.pending = True

    def __exit__(self, *_: object) -> None:
        if self._holds:
            signal.signal(signal.SIGINT, self._handler)
        if self.pending:
            self._handler(signal.SIGINT, None)
