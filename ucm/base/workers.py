"""A pool of daemon threads.

The standard executor joins its threads at exit, where one read from a dead drive would hang the engine,
and it refuses work before the exit handler that flushes the store has run.
"""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

_Result = TypeVar("_Result")

# When cores are short, loads go before saves. A thread that takes the store's lock steps back less.
NICE, VERY_NICE = 5, 10


class Workers:
    """Runs tasks in the order given. The queue has no limit of its own: each caller bounds what it adds."""

    def __init__(self, name: str, threads: int, niceness: int = 0) -> None:
        self._niceness = niceness
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._serve, name=f"ucm-{name}-{number}", daemon=True) for number in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def start(self, task: Callable[[], None]) -> None:
        """Queues a task that handles its own errors."""
        self._tasks.put(task)

    def submit(self, function: Callable[..., _Result], *arguments: Any) -> Future[_Result]:
        future: Future[_Result] = Future()

        def task() -> None:
            try:
                future.set_result(function(*arguments))
            except Exception as error:
                future.set_exception(error)

        self.start(task)
        return future

    def stop(self, timeout_s: float) -> bool:
        """Lets queued tasks finish. False if a thread is still stuck at the timeout."""
        deadline = time.monotonic() + timeout_s
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads if timeout_s else []:  # with no timeout, a worker may stop its own pool
            thread.join(max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in self._threads)

    def _serve(self) -> None:
        if self._niceness:
            with contextlib.suppress(OSError):
                os.nice(self._niceness)  # on Linux, this thread's alone
        while task := self._tasks.get():
            task()
            del task  # it may hold the last reference to an engine's tensors
