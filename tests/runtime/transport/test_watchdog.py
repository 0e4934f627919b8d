"""The watchdog's thread lingers after a run, and must not keep that run's connections and arrays alive."""

import threading
import weakref

from moose_runtime.transport.watchdog import Watchdog


def test_a_check_that_is_removed_is_let_go_at_once():
    watchdog, called = Watchdog(), threading.Event()
    watchdog.add(called.set)
    assert called.wait(30)
    watchdog.remove(called.set)
    reference = weakref.ref(called)
    del called
    assert reference() is None
