"""One thread that looks in on all runs, so that no run needs a thread or a timer to hear of a fault."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

_TICK_SECONDS = 0.025
_LINGERING_TICKS = 40  # how long the thread lives on after the last check is removed

Check = Callable[[], object]


class Watchdog:
    """A thread that calls each check at every tick, and ends when idle. A check must neither wait nor raise."""

    def __init__(self) -> None:
        self._checks: set[Check] = set()
        self._lock = threading.Lock()
        self._ticks_left = 0

    def add(self, check: Check) -> None:
        """Call `check` at every tick from now on, starting the thread if it has ended."""
        with self._lock:
            if not self._ticks_left:
                threading.Thread(target=self._tick, name="moose-watch", daemon=True).start()
            self._checks.add(check)
            self._ticks_left = _LINGERING_TICKS

    def remove(self, check: Check) -> None:
        """Stop calling `check`. Once this returns, the check is not running."""
        with self._lock:
            self._checks.discard(check)

    def _call_checks(self) -> None:
        """Call each check. This is a function of its own, so that `check` does not keep a finished run alive."""
        for check in self._checks:
            check()

    def _tick(self) -> None:
        while True:
            with self._lock:
                self._call_checks()
                if not self._checks:
                    self._ticks_left -= 1
                if not self._ticks_left:
                    return
            time.sleep(_TICK_SECONDS)
