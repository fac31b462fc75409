"""Makes Python's garbage collector run less often while any run is under way, and puts its setting back after.

Steps under way are many small objects that are all still needed. With the usual setting, looking through them again
and again takes over half the time of 2,000 concurrent runs.
"""

from __future__ import annotations

import gc
import threading

_THRESHOLD = 100_000


class _CollectingLess:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._runs = self._usual = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._runs:
                self._usual = gc.get_threshold()[0]
                if 0 < self._usual < _THRESHOLD:
                    gc.set_threshold(_THRESHOLD)
            self._runs += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._runs -= 1
            if not self._runs and gc.get_threshold()[0] == _THRESHOLD:
                gc.set_threshold(self._usual)


collecting_less = _CollectingLess()
