"""The settings around a call to `run`, such as `no_grad` and autocast, which helpers have to repeat."""

import os
import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from operator import call
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from shoal import torch_internals

Setting = tuple[Callable[[], Any], Callable[[Any], Any]]
"""How to read it, and how to write it."""


def _attribute(owner: object, name: str) -> Setting:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _set_deterministic(enabled: bool) -> None:
    torch.use_deterministic_algorithms(enabled, warn_only=torch.is_deterministic_algorithms_warn_only_enabled())


def _set_warn_only(enabled: bool) -> None:
    torch.use_deterministic_algorithms(torch.are_deterministic_algorithms_enabled(), warn_only=enabled)


def _write_environment(variables: dict[bytes, bytes]) -> None:
    for name in os.environb.keys() - variables.keys():
        del os.environb[name]
    os.environb.update(variables)


_GENERAL: list[Setting] = [
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch_internals.is_deterministic, _set_deterministic),
    (torch_internals.only_warns_of_nondeterminism, _set_warn_only),
    torch_internals.CPU_MATMUL_PRECISION,
    *torch_internals.KERNEL_CHOICES,
    # A hook that a step registers must not take the key of one that the client registered.
    _attribute(RemovableHandle, "next_id"),
]
_OF_THE_HOST: list[Setting] = [
    (torch.get_num_threads, torch.set_num_threads),  # Sums round differently on other numbers of threads.
    (os.getcwd, os.chdir),
    (vars(os.environb)["_data"].copy, _write_environment),  # The mapping itself decodes as it copies, slowly.
]
_CUDA: list[Setting] = [
    _attribute(torch.backends.cuda.matmul, "fp32_precision"),
    _attribute(torch.backends.cudnn, "benchmark"),
    _attribute(torch.backends.cudnn, "deterministic"),
    _attribute(torch.backends.cudnn, "enabled"),
    _attribute(torch.backends.cudnn.conv, "fp32_precision"),  # type: ignore[attr-defined]
]
_TPU: list[Setting] = [(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)]
_NO_BLOCK = nullcontext()


class Surroundings:
    """Reads the settings that matter on some kinds of device on the client, and repeats them on a helper."""

    def __init__(self, kinds: set[str], *, shares_host: bool = True) -> None:
        self._kinds = sorted(kinds | {"cpu"})
        self._settings = _GENERAL + (_OF_THE_HOST if shares_host else []) + (_CUDA if "cuda" in kinds else [])
        self._settings += _TPU if "tpu" in kinds else []
        self._readers = [read for read, _ in self._settings]
        self._values: list[Any] = []
        self._blocks: tuple[Any, ...] = ()

    def changes(self) -> bytes | None:
        """What is in force now, unless it is the same as at the last call."""
        values, blocks = list(map(call, self._readers)), self._read_blocks()
        if values == self._values and blocks == self._blocks:
            return None
        self._values, self._blocks = values, blocks
        return pickle.dumps((values, blocks))

    def take(self, changes: bytes) -> None:
        """Takes what `changes` returned."""
        self._values, self._blocks = pickle.loads(changes)
        self.enforce()

    def enforce(self) -> None:
        """Puts the client's settings in force, whatever a step has done to them."""
        if self._values and list(map(call, self._readers)) != self._values:
            for (read, write), value in zip(self._settings, self._values, strict=True):
                if read() != value:
                    write(value)

    def blocks(self) -> AbstractContextManager[Any]:
        """Enters the `with` blocks that the client is in."""
        if not any(self._blocks):
            return _NO_BLOCK
        (inference, autocast, default_device), stack = self._blocks, ExitStack()
        if inference:
            stack.enter_context(torch.inference_mode())
        for kind, dtype in autocast:
            stack.enter_context(torch.autocast(kind, dtype))
        if default_device:
            stack.enter_context(default_device)
        return stack

    def _read_blocks(self) -> tuple[Any, ...]:
        autocast = [(kind, torch.get_autocast_dtype(kind)) for kind in filter(torch.is_autocast_enabled, self._kinds)]
        if autocast:
            torch.clear_autocast_cache()  # It holds casts of weights that an earlier step has since updated.
        default_device = torch.get_default_device() if torch_internals.has_torch_function_mode() else None
        return torch.is_inference_mode_enabled(), autocast, default_device
