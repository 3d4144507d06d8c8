"""A tensor's bytes, reached without NumPy, whose aliases would leave the storage changed for good."""

import ctypes
from collections.abc import Sequence
from itertools import compress

import torch
import xxhash

from shoal import torch_internals

_Bytes = ctypes.c_char * 2**46  # One type for every length: ctypes is slow to make new ones.


def view_bytes(owner: object, address: int, size: int) -> memoryview:
    """The `size` bytes at `address`, which stay valid because the view keeps `owner` alive."""
    if size == 0:
        return memoryview(bytearray())
    memory = _Bytes.from_address(address)
    memory.owner = owner  # type: ignore[attr-defined]
    return memoryview(memory).cast("B")[:size]


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill one block of memory, in any order of dimensions."""
    if tensor.is_contiguous():
        return True
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether a storage, a dtype, a shape and strides say everything about the tensor's values."""
    return tensor.layout is torch.strided and not (
        torch_internals.intercepts_operators(tensor)  # First, since such a tensor may refuse the other questions.
        or tensor.is_quantized
        or tensor.is_nested
        or tensor.is_meta
        or tensor.is_conj()
        or tensor.is_neg()
    )


def flat(dense: torch.Tensor) -> torch.Tensor:
    """A dense tensor's elements as a vector, in the order of memory."""
    return dense if dense.ndim == 1 else dense.as_strided((dense.numel(),), (1,))


def whole_storage(storage: torch.UntypedStorage) -> torch.Tensor:
    """A vector of the storage's bytes."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def on_storage(
    storage: torch.UntypedStorage, dtype: torch.dtype, offset: int, shape: tuple[int, ...], stride: tuple[int, ...]
) -> torch.Tensor:
    """A tensor that views `storage`."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, stride)


def tensor_bytes(dense: torch.Tensor) -> memoryview:
    """The bytes of a dense tensor, to be read only. They are copied if it is not on the CPU."""
    dense = dense if dense.is_cpu else dense.cpu()
    address = torch_internals.storage_address(dense) + int(dense.storage_offset()) * dense.element_size()
    return view_bytes(dense, address, dense.nbytes)


def bytes_as_tensor(data: bytearray | memoryview, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    """A tensor on the bytes."""
    return (
        torch.frombuffer(data, dtype=dtype).view(shape) if len(data) else torch.empty(shape, dtype=dtype, device="cpu")
    )


def digest(tensor: torch.Tensor) -> int:
    """A hash of the tensor's values that every process computes alike."""
    if tensor.is_sparse:
        return hash(tuple(map(digest, torch_internals.sparse_parts(tensor))))
    if not is_ordinary(tensor):
        return (
            0
            if tensor.is_meta or torch_internals.is_sharded(tensor)
            else hash(tensor.detach().to_dense().dequantize().abs().sum().item())
        )
    return xxhash.xxh3_64_intdigest(tensor_bytes(tensor if is_dense(tensor) else tensor.contiguous()))


def digests_on_device(tensors: Sequence[torch.Tensor | None]) -> list[int | None]:
    """Hashes that agree between devices of one kind. An accelerator sends only sums, and is waited for once."""
    on_device = [tensor is not None and not tensor.is_cpu and is_ordinary(tensor) for tensor in tensors]
    sums = [_words(tensor).sum() for tensor in compress(tensors, on_device) if tensor is not None]
    totals = iter(torch.stack(sums).tolist() if sums else ())
    return [
        next(totals) if is_summed else None if tensor is None else digest(tensor)
        for tensor, is_summed in zip(tensors, on_device, strict=True)
    ]


def checksum(tensor: torch.Tensor) -> int:
    """A hash that the tensor's own device computes. Unlike a plain sum, it notices elements that change places."""
    words = _words(tensor)
    return int((words * torch.arange(1, 2 * len(words) + 1, 2, device=words.device)).sum())


def _words(tensor: torch.Tensor) -> torch.Tensor:
    data = flat(tensor if is_dense(tensor) else tensor.contiguous()).detach().view(torch.uint8)
    return data if len(data) % 4 or data.storage_offset() % 4 else data.view(torch.int32)
