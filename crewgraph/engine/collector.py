"""Makes Python's garbage collector run less often while any run is under way, and puts its setting back after.

Steps under way are many small objects that are all still needed. With the usual setting, looking through them again
and again takes over half the time of 2,000 concurrent runs.
"""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_THRESHOLD = 20_000
_lock = threading.RLock()
_runs = _usual = 0


@contextmanager
def collecting_less() -> Iterator[None]:
    global _runs, _usual
    with _lock:
        if not _runs and 0 < (_usual := gc.get_threshold()[0]) < _THRESHOLD:
            gc.set_threshold(_THRESHOLD)
        _runs += 1
    try:
        yield
    finally:
        with _lock:
            _runs -= 1
            if not _runs and gc.get_threshold()[0] == _THRESHOLD:
                gc.set_threshold(_usual)
