"""Bulk copies between addresses, on several cores."""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

_BATCH = 16 << 20
_MAX_THREADS = 8  # more only wait for the memory bus

_Move = tuple[int, int, int]  # target, source, size


def move(
    targets: Sequence[int],
    sources: Sequence[int],
    sizes: Sequence[int],
    reached: Callable[[int], object] | None = None,
) -> None:
    """Copies each source to its target, and has stopped writing when it returns or raises.

    If the targets ascend, reached hears now and then the address below which all are filled.
    """
    # No thread can start once the main one has ended, as in an atexit handler.
    if sum(sizes) <= 2 * _BATCH or not threading.main_thread().is_alive():
        everything = address_space()
        for target, source, size in zip(targets, sources, sizes, strict=True):
            everything[target : target + size] = everything[source : source + size]
        return
    threads = ThreadPoolExecutor(min(_usable_cores(), _MAX_THREADS), "ckpt-copy")
    try:
        for end in threads.map(_move_batch, _batches(targets, sources, sizes)):
            if reached:
                reached(end)
    finally:
        threads.shutdown(cancel_futures=True)


@functools.cache
def address_space() -> memoryview:
    """For small copies, slicing this is several times as fast as a call through ctypes."""
    return memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")


def _batches(targets: Sequence[int], sources: Sequence[int], sizes: Sequence[int]) -> Iterator[list[_Move]]:
    batch: list[_Move] = []
    batch_size = 0
    for target, source, size in zip(targets, sources, sizes, strict=True):
        for at in range(0, size, _BATCH):
            length = min(_BATCH, size - at)
            batch.append((target + at, source + at, length))
            batch_size += length
            if batch_size >= _BATCH:
                yield batch
                batch, batch_size = [], 0
    if batch:
        yield batch


def _move_batch(batch: list[_Move]) -> int:
    for target, source, size in batch:
        ctypes.memmove(target, source, size)  # releases the GIL
    return target + size


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
