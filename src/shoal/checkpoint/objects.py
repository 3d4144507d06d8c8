"""The user's objects: giving each a `state_dict`, telling whether a stored one fits, and loading all or none."""

import copy
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import ExitStack
from typing import Any, final

import torch
from torch import nn
from torch.optim import Optimizer

from shoal import nest, torch_internals
from shoal.checkpoint.manifest import Entry, Outline
from shoal.data.ordering import GENERATORS
from shoal.strategies.base import Strategy

_DIFFERENCES_SHOWN = 3


def stateful(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Objects that all have a `state_dict`. Those inside a dict or a list are named by their paths.

    Optimizers come last, since loading gives a lazy module the weights that their state is matched with.
    """
    found: dict[str, Any] = {}
    for given, value in objects.items():
        for name, obj in _stateful(given, value):
            if found.setdefault(name, obj) is not obj or name.startswith("@"):
                raise ValueError(f"The name {name!r} is used twice, or starts with '@'. Give that object another.")
    return dict(sorted(found.items(), key=lambda item: (isinstance(item[1], Optimizer), item[0])))


def is_replicated(obj: Any) -> bool:
    """Whether the strategy keeps it alike on every task."""
    return isinstance(obj, nn.Module | Optimizer)


def named_weights(objects: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Every weight, once. One that only an optimizer has is named by its position there."""
    names: dict[torch.Tensor, str] = {}
    for name, obj in objects.items():
        for key, weight in _weights(obj).items():
            if weight.is_leaf and not nn.parameter.is_lazy(weight):
                names.setdefault(weight, f"{name}.{key}")
    return {name: weight for weight, name in names.items()}


def outline(obj: Any, state: Any) -> Outline:
    """What must match for a stored state to be this object's."""
    shapes = {
        key: None if nn.parameter.is_lazy(weight) else list(weight.shape) for key, weight in _weights(obj).items()
    }
    if isinstance(obj, Optimizer):
        return {"kind": f"optimizer {type(obj).__name__}", "shapes": shapes}
    if type(obj) is _Holder:
        return {"kind": "tensor", "shapes": {"value": list(obj.value.shape)}}
    if isinstance(obj, nn.Module):
        return {"kind": "module", "shapes": {key: shapes.get(key) for key in state}}
    return {"kind": "object", "shapes": {}}


def check_fit(outlines: Mapping[str, Outline], stored: Mapping[str, Entry], where: str) -> None:
    """Raises unless the checkpoint has each of these objects."""
    for name, ours in outlines.items():
        if name not in stored:
            held = ", ".join(f"`{name}`" for name in stored if not name.startswith("@")) or "no object"
            raise ValueError(
                f"{where} has no `{name}`. It holds {held}. Restore with a Checkpoint of only those, "
                "or use another directory. Nothing has been changed."
            )
        if differences := list(_differences(stored[name]["outline"], ours)):
            more = len(differences) - _DIFFERENCES_SHOWN
            raise ValueError(
                f"{where} belongs to another model. In `{name}`, {'; '.join(differences[:_DIFFERENCES_SHOWN])}"
                f"{f', and {more} more differ' if more > 0 else ''}. Build the model that was saved, "
                "or use another directory. Nothing has been changed."
            )


def load_doubtful(strategy: Strategy, objects: Mapping[str, Any], states: dict[str, Any], undo: ExitStack) -> None:
    """Loads the objects that may yet refuse their states, takes those out of `states`, and records how to go back."""
    doubtful = {n: obj for n, obj in objects.items() if not is_replicated(obj) or _resizes_a_buffer(obj, states[n])}
    for obj in doubtful.values():  # A `state_dict` may take every task, so all come before anything can fail.
        before = obj.state_dict()
        undo.callback(obj.load_state_dict, before if type(obj) in (_Fields, _Items) else copy.deepcopy(before))
    for name, obj in doubtful.items():
        try:
            strategy._load_state(obj, states.pop(name))
        except Exception as error:
            error.add_note(f"Raised while restoring `{name}`. Nothing has been changed.")
            raise


def _stateful(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict") and not isinstance(value, type):
        yield name, torch_internals.uncompiled_module(value)
    elif isinstance(value, torch.Tensor):
        yield name, _Holder(value)
    elif isinstance(value, tuple(GENERATORS)):
        yield name, _Generator(value)
    elif nest.kind(value) is not None:
        children = nest.entries(value)
        live = {key: child for key, child in children.items() if _is_live(child)}
        for key, child in live.items():
            yield from _stateful(f"{name}.{key}", child)
        if isinstance(value, MutableMapping) or nest.kind(value) == "dataclass":
            yield name, _Fields(value, live)
        elif isinstance(value, list) and not live:
            yield name, _Items(value)
        elif len(live) < len(children):
            raise TypeError(f"`{name}` has values that cannot be restored in a {type(value).__name__}. Use a dict.")
    elif isinstance(value, torch.utils.data.DataLoader):
        raise TypeError(f"`{name}` is a DataLoader, which has no position. Pass strategy.distribute_dataset({name}).")
    else:
        raise TypeError(
            f"`{name}` is a {type(value).__name__}, which cannot be restored in place. Pass an object that has "
            f"state_dict and load_state_dict, or keep plain values in a dict: progress={{{name!r}: {name}}}."
        )


def _is_live(value: Any) -> bool:
    """Whether the script holds on to something in it, which must not be replaced by a copy."""
    if hasattr(value, "state_dict") or isinstance(value, (nn.Parameter, *GENERATORS)):
        return True
    if isinstance(value, torch.Tensor):
        return value.requires_grad and value.is_leaf
    return nest.kind(value) is not None and any(map(_is_live, nest.entries(value).values()))


def _weights(obj: Any) -> dict[str, torch.Tensor]:
    if isinstance(obj, Optimizer):
        groups = enumerate(group["params"] for group in obj.param_groups)
        return {f"param_groups.{g}.params.{p}": weight for g, weights in groups for p, weight in enumerate(weights)}
    if type(obj) is _Holder:
        return {"value": obj.value}
    return dict(obj.named_parameters(remove_duplicate=False)) if isinstance(obj, nn.Module) else {}


def _differences(stored: Outline, ours: Outline) -> Iterator[str]:
    if stored["kind"] != ours["kind"]:
        yield f"the checkpoint has the {stored['kind']} where the script has the {ours['kind']}"
        return
    there, here = stored["shapes"], ours["shapes"]
    for key in there | here:
        if key not in there or key not in here:
            yield f"{key} is only in the {'checkpoint' if key in there else 'script'}"
        elif (theirs := there[key]) is not None and (mine := here[key]) is not None and theirs != mine:
            yield f"{key} has the shape {tuple(theirs)} in the checkpoint and {tuple(mine)} in the script"


def _resizes_a_buffer(obj: Any, state: Any) -> bool:
    """Some modules allow that, such as observers for quantization. Only loading tells."""
    buffers = obj.named_buffers(remove_duplicate=False) if isinstance(obj, nn.Module) else ()
    return any(
        key in state and not nn.parameter.is_lazy(buffer) and state[key].shape != buffer.shape
        for key, buffer in buffers
    )


@final
class _Holder(nn.Module):
    """A tensor or a variable by itself."""

    value: torch.Tensor

    def __init__(self, value: torch.Tensor) -> None:
        super().__init__()
        if isinstance(value, nn.Parameter):
            self.register_parameter("value", value)
        else:
            self.register_buffer("value", value)


@final
class _Generator:
    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self._get, self._set = next(pair for kind, pair in GENERATORS.items() if isinstance(generator, kind))

    def state_dict(self) -> Any:
        return self._get(self._generator)

    def load_state_dict(self, state: Any) -> None:
        self._set(self._generator, state)


@final
class _Fields:
    """The plain values of a dict or a dataclass."""

    def __init__(self, container: Any, live: Mapping[Any, Any]) -> None:
        self._container, self._live = container, live

    def state_dict(self) -> dict[Any, Any]:
        return {key: value for key, value in nest.entries(self._container).items() if key not in self._live}

    def load_state_dict(self, state: dict[Any, Any]) -> None:
        if isinstance(self._container, MutableMapping):
            for key in self.state_dict().keys() - state.keys():
                del self._container[key]
            for key, value in state.items():
                self._container[key] = value
        else:
            for key in self.state_dict().keys() & state.keys():
                object.__setattr__(self._container, key, state[key])


@final
class _Items:
    """A list of plain values."""

    def __init__(self, items: list[Any]) -> None:
        self._items = items

    def state_dict(self) -> list[Any]:
        return list(self._items)

    def load_state_dict(self, state: list[Any]) -> None:
        self._items[:] = state
