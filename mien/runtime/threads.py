"""Thread pools whose results stay in order, with bounded buffering."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import cast

from mien.errors import MienError

_CPU_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
THREAD_COUNT = min(8, _CPU_COUNT or 1)  # each thread may hold a very large image in memory


@contextmanager
def open_thread_pool() -> Iterator[Executor]:
    """Yield a pool of `THREAD_COUNT` threads, whose pending tasks are canceled on exit."""
    pool = ThreadPoolExecutor(THREAD_COUNT)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def buffer_items[T](items: Iterable[T], is_ready: Callable[[deque[T]], bool]) -> Iterator[T]:
    """Read ahead through a FIFO queue.

    Args:
        items: The input, which is consumed lazily.
        is_ready: Given the queue, returns whether to release its oldest item.

    Yields:
        Every item, in order.

    Raises:
        MienError: If `items` raises it, after the queued items have been yielded.
    """
    queue: deque[T] = deque()
    try:
        for item in items:
            queue.append(item)
            while queue and is_ready(queue):
                yield queue.popleft()
    except MienError:
        yield from queue
        raise
    yield from queue


def prefetch_items[T](items: Iterator[T], count: int) -> Generator[T]:
    """Advance `items` in a thread, up to `count` items ahead. Closing the result stops it."""
    thread, end = ThreadPoolExecutor(1), object()
    try:
        futures = deque(thread.submit(next, items, end) for _ in range(count))
        while (item := futures.popleft().result()) is not end:
            futures.append(thread.submit(next, items, end))
            yield cast(T, item)
    finally:
        thread.shutdown(cancel_futures=True)


def call_interruptibly[T](function: Callable[[], T]) -> T:
    """Run `function` in a daemon thread, so that Ctrl-C works while it blocks in native code."""
    future = Future[T]()

    def store_result() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=store_result, daemon=True).start()
    return future.result()


def map_in_threads[T, U](pool: Executor, task: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """Apply a function in parallel, with a bounded number of pending results.

    Args:
        pool: The executor.
        task: The function to apply.
        items: Its arguments, which are consumed lazily.

    Yields:
        The results, in the order of `items`.
    """
    futures = (pool.submit(task, item) for item in items)
    return map(Future.result, buffer_items(futures, lambda queue: len(queue) > 8 * THREAD_COUNT))
