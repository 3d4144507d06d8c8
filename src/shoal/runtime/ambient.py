"""The settings around a call to `run`, such as `no_grad` and autocast, which helpers have to repeat."""

import os
import pickle
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from operator import call
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from shoal import torch_internals


def _attribute(owner: object, name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _set_deterministic(enabled: bool) -> None:
    torch.use_deterministic_algorithms(
        enabled, warn_only=torch.is_deterministic_algorithms_warn_only_enabled()
    )


def _set_warn_only(enabled: bool) -> None:
    torch.use_deterministic_algorithms(torch.are_deterministic_algorithms_enabled(), warn_only=enabled)


def _read_environment() -> dict[bytes, bytes]:
    return dict(os.environb._data)  # type: ignore[attr-defined]  # Going through the mapping takes 50 times as long.


def _write_environment(variables: dict[bytes, bytes]) -> None:
    for name in os.environb.keys() - variables.keys():
        del os.environb[name]
    os.environb.update(variables)


_GENERAL = [
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_num_threads, torch.set_num_threads),  # Sums round differently on other numbers of threads.
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch_internals.is_deterministic, _set_deterministic),
    (torch_internals.only_warns_of_nondeterminism, _set_warn_only),
    torch_internals.CPU_MATMUL_PRECISION,
    *torch_internals.KERNEL_CHOICES,
    (os.getcwd, os.chdir),
    (_read_environment, _write_environment),
    # A hook that a step registers must not take the key of one that the client registered.
    _attribute(RemovableHandle, "next_id"),
]
_CUDA = [
    _attribute(torch.backends.cuda.matmul, "fp32_precision"),
    _attribute(torch.backends.cudnn, "benchmark"),
    _attribute(torch.backends.cudnn, "deterministic"),
    _attribute(torch.backends.cudnn, "enabled"),
    _attribute(torch.backends.cudnn.conv, "fp32_precision"),  # type: ignore[attr-defined]
]


class Surroundings:
    """Reads or repeats the settings that matter on some kinds of device."""

    def __init__(self, kinds: set[str]) -> None:
        self._kinds = sorted(kinds | {"cpu"})
        self._settings = _GENERAL + (_CUDA if "cuda" in kinds else [])
        self._readers = [read for read, _ in self._settings]
        self._last: tuple[Any, bytes] = None, b""

    def describe(self) -> bytes:
        """What is in force now."""
        if (ambient := self._read()) != self._last[0]:
            self._last = ambient, pickle.dumps(ambient)
        return self._last[1]

    def _read(self) -> tuple[Any, ...]:
        autocast = [
            (kind, torch.get_autocast_dtype(kind)) for kind in self._kinds if torch.is_autocast_enabled(kind)
        ]
        if autocast:
            torch.clear_autocast_cache()  # It holds casts of weights that an earlier step has since updated.
        default_device = torch.get_default_device() if torch_internals.has_torch_function_mode() else None
        return list(map(call, self._readers)), torch.is_inference_mode_enabled(), autocast, default_device

    def repeat(self, description: bytes) -> ExitStack | None:
        """Puts in force what `describe` returned. The result, if any, must be closed after the call."""
        if description != self._last[1]:
            self._last = pickle.loads(description), description
        values, inference, autocast, default_device = self._last[0]
        stack = None
        if inference or autocast or default_device:
            stack = ExitStack()
            stack.enter_context(torch.inference_mode(inference))
            for kind, dtype in autocast:
                stack.enter_context(torch.autocast(kind, dtype))
            if default_device:
                stack.enter_context(default_device)
        if list(map(call, self._readers)) != values:
            for (read, write), value in zip(self._settings, values, strict=True):
                if read() != value:
                    write(value)
        return stack
