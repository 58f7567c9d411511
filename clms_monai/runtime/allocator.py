"""Tuning how glibc's allocator treats freed memory. This changes the whole process, so only `clms` enables it."""

import ctypes
import platform
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

# The parameters of `mallopt`.
_M_MXFAST = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4

_is_tuning_allowed = ContextVar("is_tuning_allowed", default=False)


@contextmanager
def allow_allocator_tuning() -> Iterator[None]:
    """Let `retain_freed_memory` take effect. Only a program that owns its process may call this."""
    token = _is_tuning_allowed.set(True)
    try:
        yield
    finally:
        _is_tuning_allowed.reset(token)


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Make glibc reuse freed tensors. By default it unmaps each one, and the next allocation faults its pages in."""
    if not _is_tuning_allowed.get():
        yield
        return
    # M_MXFAST=0, because fastbin chunks prevent adjacent free blocks from coalescing.
    _configure_allocator({_M_MXFAST: 0, _M_TRIM_THRESHOLD: -1, _M_MMAP_MAX: 0})
    try:
        yield
    finally:
        # These are the values that glibc's dynamic thresholds reach by themselves.
        _configure_allocator({_M_MXFAST: 128, _M_TRIM_THRESHOLD: 2**26, _M_MMAP_THRESHOLD: 2**25, _M_MMAP_MAX: 2**16})


def iterate_with_heap_trim[T](items: Iterable[T]) -> Iterator[T]:
    """Yield `items`, and return free pages to the system after each, so that fragmentation does not accumulate."""
    for item in items:
        yield item
        _configure_allocator({})


def _configure_allocator(parameters: Mapping[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        for parameter, value in parameters.items():
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)
