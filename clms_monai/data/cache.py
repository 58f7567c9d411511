"""Storage for the tensors that a run holds from start to end."""

import math
import mmap
import threading
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile

import torch
from torch import Tensor

_SEGMENT_BYTES = 2**30
_ALIGNMENT_BYTES = 64
_PAGE_RELEASE_INTERVAL_SECONDS = 0.02


class TensorCache(ExitStack):
    """Holds tensors in RAM up to `memory_mb`, and the remainder in memory-mapped files in `directory`.

    The files have no name, so the operating system deletes them when the process ends, even if it is killed.
    `torch.from_file` cannot map such a file.
    """

    def __init__(self, directory: Path | None = None, *, memory_mb: float = math.inf) -> None:
        super().__init__()
        self.directory = directory
        self.remaining_bytes = memory_mb * 2**20
        self._segments: list[mmap.mmap] = []
        self._segment_offset = 0

    def store_tensor(self, tensor: Tensor) -> Tensor:
        """Return a tensor with the values and memory order of the CPU tensor `tensor`, which replaces it."""
        if tensor.nbytes <= max(0, self.remaining_bytes):
            self.remaining_bytes -= tensor.nbytes
            return tensor
        axis_order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        inverse_order = [axis_order.index(axis) for axis in range(tensor.ndim)]
        return self._write_tensor(tensor.permute(axis_order).contiguous()).permute(inverse_order)

    def _write_tensor(self, tensor: Tensor) -> Tensor:
        if not self._segments or self._segment_offset + tensor.nbytes > len(self._segments[-1]):
            self._add_segment(max(_SEGMENT_BYTES, tensor.nbytes))
        # A write through the mapping would raise SIGBUS on a full disk, whereas a write to the file raises OSError.
        self._file.seek(self._segment_offset)
        self._file.write(tensor.flatten().view(torch.uint8).numpy().data)
        self._file.flush()
        mapped = torch.frombuffer(
            self._segments[-1], dtype=tensor.dtype, count=tensor.numel(), offset=self._segment_offset
        )
        self._segment_offset += _ALIGNMENT_BYTES * math.ceil(tensor.nbytes / _ALIGNMENT_BYTES)
        return mapped.view(tensor.shape)

    def _add_segment(self, byte_count: int) -> None:
        if self.directory is not None:
            self.directory.mkdir(parents=True, exist_ok=True)
        self._file = self.enter_context(TemporaryFile(dir=self.directory))  # noqa: SIM115
        self._file.truncate(byte_count)
        self._segment_offset = 0
        self._segments.append(mmap.mmap(self._file.fileno(), byte_count))
        if len(self._segments) == 1 and hasattr(mmap, "MADV_DONTNEED"):
            closed = threading.Event()
            self.callback(closed.set)
            threading.Thread(target=self._release_pages, args=[closed], daemon=True).start()

    def _release_pages(self, closed: threading.Event) -> None:
        """Unmap pages that were read. They stay in the page cache, but leave the resident set that clusters limit."""
        while not closed.wait(_PAGE_RELEASE_INTERVAL_SECONDS):
            for segment in self._segments:
                segment.madvise(mmap.MADV_DONTNEED)
