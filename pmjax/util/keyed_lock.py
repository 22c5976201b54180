"""Mutual exclusion between the threads that work on equal keys."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary


class KeyedLock:
    """A lock for each key. A lock is discarded when no thread holds it or waits for it."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[Hashable, threading.Lock] = WeakValueDictionary()
        self._dictionary_lock = threading.Lock()

    @contextmanager
    def acquire(self, key: Hashable) -> Iterator[None]:
        with self._dictionary_lock:
            lock = self._locks.setdefault(key, threading.Lock())
        with lock:
            yield
