"""Tensors and exceptions in messages."""

import traceback
from collections.abc import Callable
from typing import Any

import tblib.pickling_support
import torch

from shoal.remote.wire import Message
from shoal.runtime import channel
from shoal.runtime.devices import CPU
from shoal.runtime.mirror.pickling import Decoder, Encoded, Encoder


def encode(encoder: Encoder, value: Any) -> Encoded:
    """Pickles a value that refers to nothing that the reader has already."""
    return encoder.encode(value, _nothing)


def decode(message: Message) -> Any:
    """The inverse of `encode`. The tensors are views of the message, so what is to be kept has to be copied."""
    return Decoder(channel.Message(0, message.body, [_view(blob) for blob in message.blobs]), _nothing, CPU).load()


def with_storages(message: Message) -> channel.Message:
    """The message as the mirror's decoder takes it, with the blobs copied into PyTorch's own memory."""
    return channel.Message(0, message.body, [_view(blob).clone() for blob in message.blobs])


def sendable(error: BaseException, dump: Callable[[Any], object]) -> BaseException:
    """The error, made to keep its traceback. If `dump` cannot pickle it, another that describes it."""
    tblib.pickling_support.install(error)
    try:
        dump(error)
    except Exception:
        return RuntimeError("".join(traceback.format_exception(error)))
    return error


def _view(blob: memoryview) -> torch.UntypedStorage:
    return torch.frombuffer(blob, dtype=torch.uint8).untyped_storage() if blob else torch.UntypedStorage()


def _nothing(_: object) -> None:
    return None
