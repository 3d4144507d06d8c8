"""Where Shoal steps into Keras's loops, in the script. Importing this module is what adapts Keras."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, final

import keras
import torch
from keras import callbacks
from keras.src.saving.keras_saveable import KerasSaveable

from shoal.keras_adapter import steps
from shoal.keras_adapter.twins import Carrier
from shoal.keras_adapter.wrapping import wraps
from shoal.runtime.mirror.bindings import ClientOnly
from shoal.strategies.base import Strategy
from shoal.values import scope
from shoal.values.enums import ReduceOp

_HOME = "_shoal_home"
_BASE = next(cls for cls in reversed(keras.Model.__mro__) if "compile" in vars(cls) and "fit" in vars(cls))
_ON_THE_CHIEF = (callbacks.ModelCheckpoint, callbacks.CSVLogger, callbacks.TensorBoard, callbacks.ProgbarLogger)


@final
class _Home(ClientOnly):
    """The strategy that a model runs on."""

    _not_in_a_step = "fit, evaluate and predict belong outside strategy.run."

    def __init__(self, model: Any, strategy: Strategy) -> None:
        self.strategy, self._carrier = strategy, Carrier(model)

    def run(self, method: str, batches: Iterable[Any]) -> list[Any]:
        _check_suits_keras(self.strategy)
        results = []
        for batch in self.strategy.distribute_dataset(batches):
            self._carrier.refresh(self.strategy.device)
            results.append(self.strategy.run(steps.call_step, args=(self._carrier, method, steps.settings(), batch)))
            self._carrier.original.accept_changes()
        return results


def _check_suits_keras(strategy: Strategy) -> None:
    if strategy.loss_reduction is not ReduceOp.MEAN:
        raise ValueError(
            "The strategy has loss_reduction='sum', and a Keras loss has a reduction of its own. Leave the "
            "strategy's out, and give the loss reduction='sum' if you want a sum."
        )
    if hasattr(strategy._driver, "schedule"):
        raise ValueError(
            f"Keras waits for each step, so all but one of the workers of {strategy!r} would be idle. "
            "Use MultiWorkerMirroredStrategy."
        )


def _home_of(model: Any) -> _Home | None:
    """That of the scope in force, or else of the last one in which the model was built, compiled or run."""
    if scope.current_replica() is not None:
        return None
    home: _Home | None = vars(model).get(_HOME)
    strategy = scope.current_strategy()
    if strategy is not None and not strategy._is_default and (home is None or home.strategy is not strategy):
        home = vars(model)[_HOME] = _Home(model, strategy)
    return None if home is None or home.strategy._is_closed else home


def _is_chief(model: Any) -> bool:
    return model is None or (home := _home_of(model)) is None or home.strategy.is_chief


def _join_scope(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    _home_of(model)
    return original(model, *args, **kwargs)


def _make_function(kind: str, make: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    name = f"{kind}_function"
    before = getattr(model, name)
    make(model, *args, **kwargs)
    if getattr(model, name) is not before:
        setattr(model, name, partial(_call, model, f"{kind}_step", getattr(model, name)))
    return getattr(model, name)


def _call(model: Any, method: str, alone: Callable[[Any], Any], batches: Iterable[Any]) -> Any:
    if (home := _home_of(model)) is None:
        return alone(batches)
    results = home.run(method, batches)
    if method != "predict_step":
        return home.strategy.reduce("mean", results[-1])
    outputs = home.strategy.gather(results)
    return outputs[0] if len(outputs) == 1 else keras.tree.map_structure(lambda *parts: torch.cat(parts), *outputs)


def _on_the_chief(original: Callable[..., Any], callback: Any, *args: Any, **kwargs: Any) -> None:
    if _is_chief(callback.model):
        original(callback, *args, **kwargs)


@wraps(callbacks.CallbackList, "set_model")
def _leave_files_to_the_chief(set_model: Callable[..., Any], group: Any, model: Any) -> None:
    if not _is_chief(model):
        group.callbacks = [each for each in group.callbacks if not isinstance(each, _ON_THE_CHIEF)]
    set_model(group, model)


@wraps(KerasSaveable, "__reduce__")
def _refuse_to_be_sent(reduce: Callable[..., Any], saveable: Any) -> Any:
    """A copy made by saving would have weights of its own, which nothing keeps current."""
    if Strategy._running_thread == threading.get_ident() and scope.current_replica() is None:
        raise TypeError("Keras's objects run on a strategy through fit, evaluate and predict. Override train_step")
    return reduce(saveable)


def _with_the_chiefs_files(notify: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> None:
    """No task reads a backup that the chief is still writing, or leaves `fit` before the chief's files are whole."""
    home = None if group.model is None else _home_of(group.model)
    if home is not None:
        home.strategy._tasks.exchange("the start or the end of fit", None)
    notify(group, *args, **kwargs)
    if home is not None:
        home.strategy._tasks.exchange("the start or the end of fit", None)


# Keras compares the methods of a model's class with those of this base, to see which have been overridden.
for _name in ("__init__", "compile"):
    wraps(_BASE, _name)(_join_scope)
for _name in ("train", "test", "predict"):
    wraps(keras.Model, f"make_{_name}_function")(partial(_make_function, _name))
for _name in ("on_train_begin", "on_train_end"):
    wraps(callbacks.CallbackList, _name)(_with_the_chiefs_files)
for _name in ("_save_model", "on_train_end"):
    wraps(callbacks.BackupAndRestore, _name)(_on_the_chief)
