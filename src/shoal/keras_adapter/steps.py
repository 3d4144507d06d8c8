"""One of a Keras model's steps, on one replica."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, final

import keras
import torch

from shoal.keras_adapter import global_batch
from shoal.keras_adapter.twins import STEPS, Carrier, Parts
from shoal.values import scope

_SETTINGS = ("floatx", "epsilon", "image_data_format")


def settings() -> tuple[Any, ...]:
    """Those of Keras's global settings that a step may read."""
    return tuple(getattr(keras.config, name)() for name in _SETTINGS)


def call_step(carrier: Carrier, method: str, config: tuple[Any, ...], data: Any) -> Any:
    """What `run` calls."""
    for name, value in zip(_SETTINGS, config, strict=True):
        getattr(keras.config, f"set_{name}")(value)
    parts = carrier.parts()
    if (steps := parts[0].__dict__.get(STEPS)) is None or not steps.is_of(parts):
        steps = parts[0].__dict__[STEPS] = _Steps(parts)
    return steps.call(method, data)


@final
class _Steps:
    """What is kept between calls, so that nothing is compiled again."""

    def __init__(self, parts: Parts) -> None:
        self._parts, self._metrics = parts, global_batch.Metrics(parts)
        self._compiled: dict[str, Callable[..., Any]] = {}
        layers = (part for part in parts if isinstance(part, keras.Layer))
        owned = {id(each): each for layer in layers for each in layer._non_trainable_variables}
        self._assigned_by_layers = list(owned.values())

    def is_of(self, parts: Parts) -> bool:
        return len(parts) == len(self._parts) and all(a is b for a, b in zip(parts, self._parts, strict=True))

    def call(self, method: str, data: Any) -> Any:
        replica: Any = scope.current_replica()
        model = self._parts[0]
        step = getattr(model, method)
        if model.jit_compile and not model.run_eagerly:
            step = self._compiled.get(method) or self._compiled.setdefault(method, torch.compile(step))
        with (
            keras.device(str(replica.device)),
            global_batch.sharing_state(self._assigned_by_layers, replica),
            self._metrics.counting_all(),
            _calling_backward(model),
            torch.set_grad_enabled(method == "train_step"),
        ):
            return step(data)


@contextmanager
def _calling_backward(model: Any) -> Iterator[None]:
    """With `jit_compile`, Keras would take its gradients from `autograd.grad`, which is local."""
    before, vars(model)["_jit_compile"] = model.jit_compile, False
    try:
        yield
    finally:
        vars(model)["_jit_compile"] = before
