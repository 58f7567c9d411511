"""The process group of a `torchrun` job. Until `join_processes` is called, the world size is 1."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from clms_monai.error_messages import format_cause
from clms_monai.errors import InputError

_cleanup = ExitStack()  # reverts `join_processes`
_is_group_ignored = ContextVar("is_group_ignored", default=False)


def join_processes(*, backend: str | None = None, timeout_minutes: float = 120) -> None:
    """Under `torchrun`, initialise the process group, so that later calls divide their work among the ranks.

    Until `leave_processes`, ranks other than 0 log only warnings and errors.

    Args:
        backend: a backend of `torch.distributed`. Default: Gloo, and NCCL for CUDA tensors.
        timeout_minutes: the timeout of each collective operation.
    """
    is_multiprocess_job = "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if not is_multiprocess_job or get_world_size() > 1:
        return
    local_rank = int(os.environ["LOCAL_RANK"])
    if local_rank < torch.cuda.device_count():
        torch.cuda.set_device(local_rank)
    if backend is None:
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, timeout=timedelta(minutes=timeout_minutes))
    if not is_main_process():
        logger = logging.getLogger("clms_monai")
        _cleanup.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.WARNING)


def leave_processes() -> None:
    """Restore the logger's level, and destroy the process group if there is one."""
    _cleanup.close()
    if get_world_size() > 1:
        dist.destroy_process_group()


@contextmanager
def ignore_process_group() -> Iterator[None]:
    """Make the world size 1 inside the context, so that no collective operation runs on the caller's process group."""
    token = _is_group_ignored.set(True)
    try:
        yield
    finally:
        _is_group_ignored.reset(token)


def get_world_size() -> int:
    if _is_group_ignored.get() or not (dist.is_available() and dist.is_initialized()):
        return 1
    return dist.get_world_size()


def get_rank() -> int:
    return dist.get_rank() if get_world_size() > 1 else 0


def is_main_process() -> bool:
    return get_rank() == 0


def gather_objects[T](value: T) -> list[T]:
    """Return the `value` of every rank, in rank order. Every rank must call this."""
    if get_world_size() == 1:
        return [value]
    values: list[Any] = [None] * get_world_size()
    dist.all_gather_object(values, value)
    return values


def broadcast_object[T](value: T) -> T:
    """Return the `value` of rank 0, so that rounding differences cannot make the ranks diverge."""
    values = [value]
    if get_world_size() > 1:
        dist.broadcast_object_list(values, src=0)
    return values[0]


def barrier() -> None:
    if get_world_size() > 1:
        dist.barrier()


@contextmanager
def synchronize_exit() -> Iterator[None]:
    """Wait for all ranks at the end of the context, and convert a communication error to an `InputError`."""
    try:
        yield
        barrier()
    except RuntimeError as error:
        if get_world_size() == 1 or not _is_communication_error(error):
            raise
        cause = format_cause(error)
        raise InputError(
            "Another process of this job has stopped, or cannot be reached. Run the same command again to resume. "
            f"Cause: {cause}"
        ) from error


def _is_communication_error(error: RuntimeError) -> bool:
    # NCCL and the store raise DistError. Gloo has no exception type: it raises a plain RuntimeError, also from
    # `backward()`, whose message starts with the path of a Gloo source file.
    return isinstance(error, dist.DistError) or "gloo" in str(error).lower()
