"""A random stream for each replica and each call, which leaves the client's own streams untouched.

The streams follow from the client's generators as they were when they were last seeded.
"""

import _random
import functools
import random
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import xxhash

from shoal import torch_internals
from shoal.runtime import generators
from shoal.runtime.generators import NUMPY, PYTHON
from shoal.runtime.memory import digest, view_bytes
from shoal.values import scope

Seeds = tuple[int, ...]
"""One call's seeds for PyTorch, `random` and NumPy."""

_reseedings: Counter[str] = Counter()
_numpy: Any = np.random

_FINGERPRINTS: list[Callable[[], int]] = [
    lambda: digest(torch.get_rng_state()),
    lambda: _hash(random.getstate()),
    lambda: _hash([np.ravel(part).tolist() for part in NUMPY.get_state(legacy=False)["state"].values()]),
]


@functools.cache
def _count_reseedings() -> None:
    """Seeding twice with one seed leaves no trace in a generator that has not been drawn from."""

    def counted(library: str, seed: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(seed)
        def seed_and_count(*args: Any, **kwargs: Any) -> Any:
            if scope.current_replica() is None:
                _reseedings[library] += 1
            return seed(*args, **kwargs)

        return seed_and_count

    seeding = {"torch": torch_internals.SEEDING, "random": (random, "seed"), "numpy": (np.random, "seed")}
    for library, (module, name) in seeding.items():
        _reseedings[library] = 0
        setattr(module, name, counted(library, getattr(module, name)))


class SeedSequence:
    """On the client: the seeds of one call after another."""

    def __init__(self, replicas: int, device: torch.device) -> None:
        _count_reseedings()
        self._replicas, self._device = replicas, device
        self._seeds = [0, 0, 0]
        self._epochs: list[object] = [None, None, None]

    def next(self) -> Seeds:
        """The first replica's seeds. The others add their ids."""
        if (epochs := _epochs()) != self._epochs:
            for library, fingerprint in enumerate(_FINGERPRINTS):
                if epochs[library] != self._epochs[library]:
                    self._seeds[library] = fingerprint() >> 2
            self._epochs = epochs
        self._seeds = [seed + self._replicas for seed in self._seeds]
        return tuple(self._seeds)

    def state(self) -> dict[str, Any]:
        """Plain data that decides every later draw of the script and of its steps."""
        is_current = [now == then for now, then in zip(_epochs(), self._epochs, strict=True)]
        state = {
            "script": generators.get_state(),
            "steps": [seed if current else None for seed, current in zip(self._seeds, is_current, strict=True)],
        }
        if self._device.type != "cpu":
            state[self._device.type] = _DeviceGenerator(self._device).get_state()
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        """Takes what `state` returned, under any strategy."""
        generators.set_state(state["script"])
        if self._device.type in state:
            _DeviceGenerator(self._device).set_state(state[self._device.type])
        self._seeds = [seed or 0 for seed in state["steps"]]
        self._epochs = [None if seed is None else now for seed, now in zip(state["steps"], _epochs(), strict=True)]


class Streams:
    """On a replica: switches the process's generators to the replica's streams, and back."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self._rank = rank
        self._generators = [torch.default_generator]
        if device.type != "cpu":
            self._generators.append(_DeviceGenerator(device))  # type: ignore[arg-type]
        self._python_state, self._numpy = _twister_of(PYTHON), np.random.MT19937()
        self._saved: tuple[Any, ...] = ()

    def start(self, seeds: Seeds) -> None:
        """Switches to this replica's streams for one call."""
        states = [generator.get_state() for generator in self._generators]
        self._saved = states, self._python_state.tobytes(), PYTHON.gauss_next, _numpy.get_bit_generator()
        for generator in self._generators:
            generator.manual_seed(seeds[0] + self._rank)
        PYTHON.seed(seeds[1] + self._rank)
        _numpy.set_bit_generator(self._numpy)
        NUMPY.seed((seeds[2] + self._rank) & 0xFFFFFFFF)

    def stop(self) -> None:
        """Switches back, if `start` was called."""
        if self._saved:
            (states, self._python_state[:], PYTHON.gauss_next, numpy), self._saved = self._saved, ()
            for generator, state in zip(self._generators, states, strict=True):
                generator.set_state(state)
            _numpy.set_bit_generator(numpy)


class _DeviceGenerator:
    """An accelerator's default generator, through the functions that every kind of accelerator has."""

    def __init__(self, device: torch.device) -> None:
        module = torch.get_device_module(device)
        self.manual_seed = module.manual_seed
        self.get_state = functools.partial(module.get_rng_state, device)
        self.set_state = functools.partial(module.set_rng_state, device=device)
        if device.type == "tpu":  # TorchTPU lets only PyTorch itself call `get_rng_state`.
            generator = module.default_generators[device.index]
            self.get_state, self.set_state = generator.get_state, generator.set_state


def _epochs() -> list[object]:
    """For each library, something that changes whenever the script seeds it."""
    return [(_reseedings["torch"], torch.default_generator.initial_seed()), _reseedings["random"], _reseedings["numpy"]]


def _twister_of(generator: random.Random) -> memoryview:
    """The state of a generator, in place. `getstate` makes 625 integers, and would be a fifth of an empty call."""
    header = object.__basicsize__
    return view_bytes(generator, id(generator) + header, _random.Random.__basicsize__ - header)


def _hash(state: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(state).encode())
