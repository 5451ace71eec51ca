"""Prefetch results on a thread pool. NumPy, Arrow and DuckDB release the GIL."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Input = TypeVar("Input")
Output = TypeVar("Output")


def map_concurrently(
    function: Callable[[Input], Output], inputs: Iterable[Input], thread_count: int = 2, max_pending: int = 8
) -> Generator[Output, None, None]:
    """Yield `function(value)` for `inputs` in order. At most `max_pending` results are pending, which bounds memory."""
    pool, pending_futures = ThreadPoolExecutor(thread_count), deque[Future[Output]]()
    try:
        for value in inputs:
            pending_futures.append(pool.submit(function, value))
            if len(pending_futures) > max_pending:
                yield pending_futures.popleft().result()
        while pending_futures:
            yield pending_futures.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
