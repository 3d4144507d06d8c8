"""A copy of a Keras model on each helper, whose tensors are those that `run` keeps current.

`run` cannot send the model itself. Keras pickles one by saving it, which loses all that is not in its config, and
keys its tables by `id`.
"""

import io
import pickle
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, islice
from operator import is_not
from types import FunctionType, ModuleType
from typing import Any, final

import cloudpickle
import keras
import numpy as np
import torch
from cloudpickle.cloudpickle import _dynamic_class_reduce
from keras.src.ops.node import Node
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.utils import tracking

from shoal.runtime.mirror import bindings, origins
from shoal.runtime.mirror.bindings import Binding, ClientOnly, Global, Placeholder
from shoal.runtime.mirror.pickling import SIMPLE
from shoal.runtime.mirror.refusals import cannot_send

STEPS = "_shoal_steps"
"""The attribute of a model in which each process keeps what it has compiled."""

_PARTS = (KerasSaveable, keras.Variable, keras.KerasTensor, Node, tracking.Tracker, torch.nn.ParameterDict)
_TRACKED = (tracking.TrackedList, tracking.TrackedDict, tracking.TrackedOrderedDict, tracking.TrackedSet)
_OF_THE_LOOP = frozenset(
    {"train_function", "test_function", "predict_function", "history", "_eval_epoch_iterator", "training"}
    | {"stop_training", "stop_evaluating", "stop_predicting", STEPS}
)
_OF_THE_LAST_CALL = {"_losses": list, "_loss_ids": set}

Parts = list[Any]
"""The Keras objects that a model consists of or refers to. The first is the model."""


@final
class Carrier(torch.nn.Module):
    """What a step refers to in place of a Keras model."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.recipe = b""
        self.state: dict[str, Any] = {}
        """Tensors, arrays and PyTorch's own modules, which the recipe only names."""
        self.modes = b""
        """Which parts are in training mode. It changes too often to be in the recipe."""
        self.original = _Original(model)

    def refresh(self, device: torch.device) -> None:
        """On the client, before a step: takes in what the script, or a callback, has changed."""
        original = self.original
        if original.has_changed():
            survey = _Packer({})
            survey.visit(original.parts[0])
            self.recipe = (packer := _Packer(survey.numbers)).pack(survey.parts, survey.of_modules)
            self.state = dict(packer.state.values())
            original.watch(survey)
            for tensor in self.state.values():
                if isinstance(tensor, torch.nn.Parameter) and tensor.device != device:
                    tensor.data = tensor.data.to(device)
        self.modes = bytes(vars(part).get("training") is True for part in original.parts)

    def parts(self) -> Parts:
        """In a step: the model's parts in this process."""
        if isinstance(self.original, _Original):
            return self.original.parts
        recipe, parts = _twins.get(self, (b"", []))
        if recipe != self.recipe:
            parts = _Unpacker(self.recipe, self.state).unpack()
        _twins[self] = self.recipe, parts
        for part, mode in zip(parts, self.modes, strict=True):
            if isinstance(part, torch.nn.Module):
                vars(part)["training"] = bool(mode)
        return parts


_twins: weakref.WeakKeyDictionary[Carrier, tuple[bytes, Parts]] = weakref.WeakKeyDictionary()


@final
class _Original(ClientOnly):
    """The script's model, with a shallow snapshot of everything that its recipe was made from."""

    _not_in_a_step = "A helper has a copy of the Keras model."

    def __init__(self, model: Any) -> None:
        self.parts: Parts = [model]
        self._views: list[Iterable[Any]] = []
        self._variables: list[Binding] = []
        self._seen: list[Any] = []

    def watch(self, survey: "_Packer") -> None:
        self.parts, self._views, self._variables = survey.parts, survey.views, survey.variables
        self.accept_changes()

    def accept_changes(self) -> None:
        """After a step, whose changes every replica has made for itself."""
        self._seen = self._values()

    def has_changed(self) -> bool:
        values = self._values()
        return not values or len(values) != len(self._seen) or any(map(is_not, values, self._seen))

    def _values(self) -> list[Any]:
        return [*chain.from_iterable(self._views), *(variable.get() for variable in self._variables)]


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles the attributes of one part after another, since a deep model would overflow the stack."""

    def __init__(self, numbers: dict[int, int]) -> None:
        """With the `numbers` that a survey has given the parts, it knows an `id` of one when it sees it."""
        self._file = io.BytesIO()
        super().__init__(self._file)
        self.numbers, self._knows_ids = numbers, bool(numbers)
        self.parts: Parts = []
        self.state: dict[int, tuple[str, Any]] = {}
        self.views: list[Iterable[Any]] = []
        self.variables: list[Binding] = []
        self.of_modules: dict[Global, ModuleType] = {}
        """What the user's code may read through one of the user's modules, as in `settings.RATE`."""
        self._modules: list[ModuleType] = []
        self._words: set[str] = set()
        self._watched: dict[int, object] = {}
        self._owner = ""

    def visit(self, model: Any) -> None:
        self.persistent_id(model)
        visited, considered = 0, set[Global]()
        while True:  # A part may lead to a module's global, and that to more parts.
            visited = self._dump_attributes(self.parts, visited)
            if not (new := {key: home for key, home in self._named_globals().items() if key not in considered}):
                break
            considered.update(new)
            for variable, module in new.items():
                with suppress(TypeError, pickle.PicklingError):  # A helper's import gives it a lock of its own.
                    self.dump(variable.get())
                    self.of_modules[variable] = module
        self.variables += self.of_modules

    def _named_globals(self) -> dict[Global, ModuleType]:
        return {
            Global.of(vars(module), name): module
            for module in self._modules
            for name in sorted(self._words.intersection(vars(module)))
            if not name.startswith("__")
        }

    def pack(self, parts: Parts, of_modules: dict[Global, ModuleType]) -> bytes:
        self.dump(len(parts))
        for part in parts:  # Each has to exist before its `id` is read.
            self.dump(part)
        self._dump_attributes(parts, 0)
        self.dump([(module, variable.name, variable.get()) for variable, module in of_modules.items()])
        return self._file.getvalue()

    def _dump_attributes(self, parts: Parts, start: int) -> int:
        for part in islice(parts, start, None):  # It grows during a survey.
            self._owner = str(vars(part).get("_name") or type(part).__name__)
            attributes = {key: value for key, value in vars(part).items() if key not in _OF_THE_LOOP}
            attributes |= {key: empty() for key, empty in _OF_THE_LAST_CALL.items() if key in attributes}
            self._watch(vars(part))
            try:
                self.dump((part, attributes))
            except (TypeError, pickle.PicklingError) as error:
                raise TypeError(cannot_send(getattr(part, "name", self._owner), part, error)) from error
        return len(parts)

    def persistent_id(self, obj: Any) -> object:
        if type(obj) in SIMPLE:
            return ("id", self.numbers[obj]) if self._knows_ids and type(obj) is int and obj in self.numbers else None
        if isinstance(obj, _PARTS):
            if id(obj) not in self.numbers:
                self.numbers[id(obj)] = len(self.parts)
                self.parts.append(obj)
            return "part", self.numbers[id(obj)], type(obj)
        if isinstance(obj, torch.Tensor | np.ndarray) or _is_torch_alone(obj):
            return "state", self.state.setdefault(id(obj), (f"{self._owner} {len(self.state)}", obj))[0]
        if not self._knows_ids:
            self._watch(obj)
        return None

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, _TRACKED):
            plain = next(kind for kind in (list, OrderedDict, dict, set) if isinstance(obj, kind))
            return type(obj), (plain(obj),), vars(obj)
        if isinstance(obj, ClientOnly):
            return Placeholder, (obj._not_in_a_step, type(obj).__name__)
        # The user's code goes by value, since the globals that it reads may be layers or metrics.
        if type(obj) is FunctionType and not origins.has_installed_globals(obj.__globals__):
            self.variables += [*bindings.cells_of(obj), *bindings.globals_of(obj)]
            self._words |= bindings.names_in(obj.__code__).words
            return self._dynamic_function_reduce(obj)
        if isinstance(obj, ModuleType) and not origins.is_installed(obj.__name__):
            self._modules.append(obj)
        if isinstance(obj, type) and not origins.is_installed(obj.__module__):
            return _dynamic_class_reduce(obj)
        return super().reducer_override(obj)

    def _watch(self, obj: Any) -> None:
        if id(obj) in self._watched:
            return
        self._watched[id(obj)] = obj
        if isinstance(obj, dict | list | set):
            self.views.append(obj.values() if isinstance(obj, dict) else obj)
        elif hasattr(obj, "__dict__") and not isinstance(obj, type | ModuleType | FunctionType):
            self._watch(vars(obj))


class _Unpacker(pickle.Unpickler):
    def __init__(self, recipe: bytes, state: dict[str, Any]) -> None:
        super().__init__(io.BytesIO(recipe))
        self._state = state
        self._parts: dict[int, Any] = {}

    def unpack(self) -> Parts:
        parts = [self.load() for _ in range(self.load())]
        for _ in parts:
            part, attributes = self.load()
            vars(part).update(attributes)
        for module, name, value in self.load():
            setattr(module, name, value)
        return parts

    def persistent_load(self, name: Any) -> Any:
        kind, key, *cls = name
        if kind == "state":
            return self._state[key]
        if key not in self._parts:
            self._parts[key] = object.__new__(*cls)
        return id(self._parts[key]) if kind == "id" else self._parts[key]


def _is_torch_alone(obj: object) -> bool:
    return isinstance(obj, torch.nn.Module) and not any(isinstance(each, KerasSaveable) for each in obj.modules())
