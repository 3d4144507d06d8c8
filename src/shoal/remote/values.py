"""Tensors and exceptions in messages."""

import io
import pickle
import traceback
from collections.abc import Callable
from typing import Any

import cloudpickle
import tblib.pickling_support
import torch

from shoal.plain_data import DTYPES
from shoal.remote.wire import Blobs, Message
from shoal.runtime import channel
from shoal.runtime.memory import bytes_as_tensor, is_ordinary, tensor_bytes


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is torch.Tensor and is_ordinary(obj):
            return _tensor, (pickle.PickleBuffer(tensor_bytes(obj.contiguous())), str(obj.dtype), *obj.shape)
        return NotImplemented if obj is _tensor else super().reducer_override(obj)


def _tensor(blob: memoryview, dtype: str, *shape: int) -> torch.Tensor:
    return bytes_as_tensor(blob, DTYPES[dtype], shape)


def encode(value: Any) -> tuple[bytes, Blobs]:
    """A pickle, and the memory of its tensors."""
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _Pickler(file, 5, buffers.append).dump(value)
    return file.getvalue(), [buffer.raw() for buffer in buffers]


def decode(message: Message) -> Any:
    """The inverse of `encode`. The tensors are views of the message, so what is to be kept has to be copied."""
    return pickle.loads(message.body, buffers=message.blobs)


def with_storages(message: Message) -> channel.Message:
    """The message as the mirror's decoder takes it, with the blobs copied into PyTorch's own memory."""
    views = (bytes_as_tensor(blob, torch.uint8, [len(blob)]) for blob in message.blobs)
    return channel.Message(0, message.body, [tensor.untyped_storage().clone() for tensor in views])


def sendable(error: BaseException, dump: Callable[[Any], object]) -> BaseException:
    """The error, made to keep its traceback. If `dump` cannot pickle it, another that describes it."""
    tblib.pickling_support.install(error)
    try:
        dump(error)
    except Exception:
        return RuntimeError("".join(traceback.format_exception(error)))
    return error
