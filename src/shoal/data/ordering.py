"""What decides the order of a source's batches, beside the script's own generators."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def ordering_state(source: Any) -> dict[str, Any]:
    """The generators that a loader, its samplers and its dataset hold, and their `epoch`s, as plain data."""
    return {name: _STATEFUL[kind][0](vars(owner)[key]) for name, owner, key, kind in _ordering(source)}


def loading_state(source: Any) -> dict[str, Any]:
    """The part of `ordering_state` that is the dataset's alone."""
    of_order = {id(vars(owner)[key]) for name, owner, key, _ in _ordering(source) if not name.startswith("dataset.")}
    names = {name for name, owner, key, _ in _ordering(source) if id(vars(owner)[key]) not in of_order}
    return {name: state for name, state in ordering_state(source).items() if name in names}


def set_ordering_state(source: Any, state: dict[str, Any]) -> None:
    """Takes what `ordering_state` returned."""
    for name, owner, key, kind in _ordering(source):
        if name in state and kind is int:
            setattr(owner, key, state[name])
        elif name in state:
            _STATEFUL[kind][1](vars(owner)[key], state[name])


GENERATORS: dict[type, tuple[Any, Any]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (lambda own: own.get_state(legacy=False), np.random.RandomState.set_state),
    np.random.Generator: (lambda own: own.bit_generator.state, lambda own, to: setattr(own.bit_generator, "state", to)),
}
"""How to get and set the state of each kind."""
_STATEFUL: dict[type, tuple[Any, Any]] = {int: (int, None), **GENERATORS}


def _ordering(source: Any) -> Iterator[tuple[str, Any, str, type]]:
    owners = {
        "source": source,
        **{name: getattr(source, name, None) for name in ("dataset", "sampler", "batch_sampler")},
    }
    owners["inner_sampler"] = getattr(owners["batch_sampler"], "sampler", None)
    for name, owner in owners.items():
        for key, value in getattr(owner, "__dict__", {}).items():
            if type(value) in _STATEFUL and (type(value) is not int or key == "epoch"):
                yield f"{name}.{key}", owner, key, type(value)
