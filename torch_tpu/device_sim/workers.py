"""The threads that help with a call. They sleep between calls, and a forked child starts with none."""

import os
import queue
import threading
from collections.abc import Callable

MAX_THREADS = 256

Job = Callable[[], object]


class _Pool:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._lock, self._size = threading.Lock(), 0

    def offer(self, jobs: list[Job]) -> None:
        """The caller must not depend on these jobs: they may start late or, if no thread can be had, never."""
        if self._size < len(jobs):
            self._grow(len(jobs))
        for job in jobs[: max(self._size - self._jobs.qsize(), 0)]:
            self._jobs.put(job)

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
offer = _pool.offer
