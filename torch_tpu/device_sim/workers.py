"""The threads that help with a call. They sleep between calls, and a forked child starts with none.

Threads that meet at barriers are slower than one thread once they have to take turns on a core. So calls use no more
threads than there are cores, and fewer for a while after the calling thread has been kept off its own.
"""

import collections
import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

_CROWDED_SHARE = 0.3  # of a call's time that the calling thread was not running
_CROWDED_SECONDS = 0.0005  # less than this is noise
_CROWDED_CALLS = 2  # in a row
_CALLS_BETWEEN_TRIES = 12  # so trying all the threads again costs a small share of the time
_MOST_SECONDS_BETWEEN_TRIES = 5.0

Job = Callable[[], object]
Item = TypeVar("Item")
Result = TypeVar("Result")


class Throttle:
    """Halves the threads when cores are crowded. Calls that race on it can only blur its estimate."""

    def __init__(self) -> None:
        self._limit, self._until, self._crowded = 1, 0.0, 0

    def usable(self, threads: int, now: float) -> int:
        return max(min(threads, self._limit if now < self._until else _cores()), 1)

    def record(self, threads: int, now: float, seconds: float, running: float) -> None:
        """A shared call ended `now`. It took `seconds`, for `running` of which its own thread had a core."""
        crowded = seconds - running > max(_CROWDED_SHARE * seconds, _CROWDED_SECONDS)
        self._crowded = self._crowded + 1 if crowded else 0
        if self._crowded >= _CROWDED_CALLS:
            self._limit = threads // 2
            self._until = now + min(_CALLS_BETWEEN_TRIES * seconds, _MOST_SECONDS_BETWEEN_TRIES)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Pool:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._lock, self._size, self._throttle = threading.Lock(), 0, Throttle()

    def usable(self, threads: int) -> int:
        """How many of the threads that a call could use it should."""
        return self._throttle.usable(threads, time.monotonic()) if threads > 1 else 1

    def run(self, own: Job, helpers: list[Job]) -> None:
        """`own` must not depend on the helpers: they may start late or, if no thread can be had, never."""
        if self._size < len(helpers):
            self._grow(len(helpers))
        start, running = time.monotonic(), time.thread_time()
        for job in helpers[: max(self._size - self._jobs.qsize(), 0)]:
            self._jobs.put(job)
        own()
        now = time.monotonic()
        self._throttle.record(1 + len(helpers), now, now - start, time.thread_time() - running)

    def _grow(self, size: int) -> None:
        with self._lock:
            while self._size < size:
                try:
                    threading.Thread(target=_serve, args=(self._jobs,), name="torch_tpu", daemon=True).start()
                except RuntimeError:  # the process is at its limit of threads, or is ending
                    return
                self._size += 1


def _serve(jobs: "queue.SimpleQueue[Job]") -> None:
    while True:
        jobs.get()()


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.forget)
usable, run = _pool.usable, _pool.run


def each(call: Callable[[Item, int], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """`call(item, threads)` for every item. Threads take whole items, so meet at no barrier, and share the rest."""
    count = usable(threads)
    whole = len(items) - len(items) % count if count > 1 else 0
    futures = [Future[Result]() for _ in range(whole)]
    waiting = collections.deque(zip(futures, items, strict=False))

    def serve() -> None:
        with contextlib.suppress(IndexError):  # none is left
            while True:
                future, item = waiting.popleft()
                try:
                    future.set_result(call(item, 1))
                except Exception as error:
                    future.set_exception(error)

    try:
        if whole:
            run(serve, [serve] * (count - 1))
    finally:
        waiting.clear()
    return [*(future.result() for future in futures), *(call(item, threads) for item in items[whole:])]
