"""Safetensors files, a piece at a time.

The safetensors library wants every tensor whole in memory to write a file, and maps the file to read it. Neither
will do for a table that no process can hold, so the header is written and read here.
"""

import json
import math
import mmap
import os
from collections.abc import Iterator
from typing import IO, Any, final

import torch

from shoal.plain_data import DTYPES, Rows, Tensors
from shoal.runtime.memory import tensor_bytes

PIECE = 16 << 20
"""The bytes that are read, written or sent at a time."""

_READ_AT_ONCE = 1 << 16
_METADATA = "__metadata__"
_CODES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.complex64: "C64",
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


@final
class Layout:
    """Where each tensor lies in a file."""

    def __init__(self, tensors: Tensors) -> None:
        self._places: list[tuple[torch.Tensor | Rows, slice]] = []
        self.size = 0
        """The bytes after the header."""
        header: dict[str, Any] = {_METADATA: {"format": "pt"}}
        for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):  # Keeps each aligned.
            if name == _METADATA:
                raise ValueError(f"safetensors reserves the name {name!r}. Give that tensor another key.")
            start, shape = self.size, list(tensor.shape)
            self.size += math.prod(shape) * tensor.dtype.itemsize
            if tensor.dtype not in _CODES:
                header[_METADATA][f"dtype of {name}"] = str(tensor.dtype)
                shape.append(tensor.dtype.itemsize)
            header[name] = {"dtype": _CODES.get(tensor.dtype, "U8"), "shape": shape, "data_offsets": [start, self.size]}
            self._places.append((tensor, slice(start, self.size)))
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        self._header = len(text).to_bytes(8, "little") + text

    def stream(self) -> Iterator[bytes | memoryview]:
        """The file's bytes, read from the tensors as they are asked for."""
        yield self._header
        for tensor, place in self._places:
            for piece in _pieces(tensor, place.stop - place.start):
                yield tensor_bytes(piece.detach().cpu().resolve_conj().resolve_neg().contiguous())

    def snapshot(self, memory: torch.Tensor) -> list[bytes | memoryview]:
        """The file's bytes, copied into `memory`, which is a vector of `size` bytes. No tensor may be `Rows`."""
        for tensor, place in self._places:
            assert isinstance(tensor, torch.Tensor)
            if tensor.numel():
                memory[place].view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
        return [self._header, *map(tensor_bytes, memory.split(PIECE))]


def _pieces(tensor: torch.Tensor | Rows, size: int) -> Iterator[torch.Tensor]:
    if not isinstance(tensor, Rows):
        yield tensor
    elif size:
        rows = tensor.shape[0]
        at_once = max(1, rows * PIECE // size)
        for start in range(0, rows, at_once):
            yield tensor.read(start, min(start + at_once, rows))


def open_tensors(file: IO[bytes]) -> Tensors:
    """The tensors of a local file whose checksum is right. Large ones are `Rows`, valid while it stays open."""
    length = int.from_bytes(os.pread(file.fileno(), 8, 0), "little")
    header = json.loads(os.pread(file.fileno(), length, 8))
    metadata = header.pop(_METADATA)
    tensors: Tensors = {}
    for name, entry in header.items():
        (start, stop), dtype, shape = entry["data_offsets"], _DTYPES[entry["dtype"]], entry["shape"]
        if (true_dtype := metadata.get(f"dtype of {name}")) is not None:
            dtype, shape = DTYPES[true_dtype], shape[:-1]
        found = file, 8 + length + start, torch.Size(shape), dtype
        tensors[name] = FileRows(*found) if stop - start > _READ_AT_ONCE else _read(*found)
    return tensors


@final
class FileRows(Rows):
    """A tensor in an open file."""

    def __init__(self, file: IO[bytes], offset: int, shape: torch.Size, dtype: torch.dtype) -> None:
        self._file, self._offset, self.shape, self.dtype = file, offset, shape, dtype

    def read(self, start: int, stop: int) -> torch.Tensor:
        rows, row = range(self.shape[0])[start:stop], self.shape[1:]
        offset = self._offset + rows.start * row.numel() * self.dtype.itemsize
        return _read(self._file, offset, torch.Size((len(rows), *row)), self.dtype)

    def mapped(self) -> torch.Tensor:
        """The whole tensor, whose pages are read as they are used. It outlives the file, and writes stay private."""
        memory = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)
        return torch.frombuffer(memory, dtype=self.dtype, count=self.shape.numel(), offset=self._offset).view(
            self.shape
        )


def _read(file: IO[bytes], offset: int, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    rest = tensor_bytes(tensor)  # Nothing watches a new tensor for writes.
    while rest:
        if not (count := os.preadv(file.fileno(), [rest[:PIECE]], offset)):
            raise OSError(f"{file.name} ends in the middle of a tensor. It has been changed since it was checked.")
        rest, offset = rest[count:], offset + count
    return tensor
