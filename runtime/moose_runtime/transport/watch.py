"""One thread that looks in on all runs, so that no run needs a thread or a timer to hear of a fault."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

_TICK_SECONDS = 0.025
_LINGERING_TICKS = 40

Check = Callable[[], object]


class Watch:
    """Calls each check at every tick. A check neither waits nor raises. The thread ends when it has long had none."""

    def __init__(self) -> None:
        self._checks: set[Check] = set()
        self._lock = threading.Lock()
        self._ticks_left = 0

    def add(self, check: Check) -> None:
        with self._lock:
            if not self._ticks_left:
                threading.Thread(target=self._tick, name="moose-watch", daemon=True).start()
            self._checks.add(check)
            self._ticks_left = _LINGERING_TICKS

    def remove(self, check: Check) -> None:
        """Once this returns, the check is not running."""
        with self._lock:
            self._checks.discard(check)

    def _tick(self) -> None:
        while self._check_all():
            time.sleep(_TICK_SECONDS)

    def _check_all(self) -> bool:
        with self._lock:
            for check in self._checks:
                check()
            self._ticks_left -= not self._checks
            return self._ticks_left > 0
