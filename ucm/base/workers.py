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

# When cores are short, loads go before saves.
NICE = 5


class Workers:
    """Runs tasks in the order given. The queue has no limit of its own: each caller bounds what it adds."""

    def __init__(self, name: str, threads: int, niceness: int = 0, on_demand: bool = False) -> None:
        """`on_demand` starts all threads but one only when they are needed. Python may start none at exit."""
        self._name = name
        self._niceness = niceness
        self._most_threads = threads
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._unfinished_tasks = 0
        self._threads: list[threading.Thread] = []
        for _ in range(1 if on_demand else threads):
            self._add_thread()

    def start(self, task: Callable[[], None]) -> None:
        """Queues a task that handles its own errors."""
        self._tasks.put(task)
        with self._lock:
            self._unfinished_tasks += 1
            if len(self._threads) < min(self._unfinished_tasks, self._most_threads):
                with contextlib.suppress(RuntimeError):
                    self._add_thread()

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
        with self._lock:
            self._most_threads = 0
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads if timeout_s else []:  # with no timeout, a worker may stop its own pool
            thread.join(max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in self._threads)

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._serve, name=f"ucm-{self._name}-{len(self._threads)}", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _serve(self) -> None:
        if self._niceness:
            with contextlib.suppress(OSError):
                os.nice(self._niceness)  # on Linux, this thread's alone
        while task := self._tasks.get():
            task()
            del task  # it may hold the last reference to an engine's tensors
            with self._lock:
                self._unfinished_tasks -= 1
