"""A random stream for each replica, which leaves the client's own streams untouched.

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
from shoal.runtime.memory import digest, view_bytes
from shoal.values import scope

Origin = tuple[int, int]
"""The seed of a stream that runs on from call to call, and how many times its library had been seeded."""
Seeds = tuple[int, Origin, Origin]
"""One call's seed for PyTorch, and the origins for `random` and NumPy, which are slow to seed."""

_reseedings: Counter[str] = Counter()
_numpy: Any = np.random
_python: Any = random.random.__self__  # type: ignore[attr-defined]


def generators() -> list[object]:
    """The process's own generators. A step that refers to one means its replica's."""
    return [torch.default_generator, _python, np.random.rand.__self__]  # type: ignore[attr-defined]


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

    def __init__(self, replicas: int) -> None:
        _count_reseedings()
        self._replicas = replicas
        self._torch = 0
        self._torch_epoch: object = None
        self._random = self._numpy = (0, -1)

    def next(self) -> Seeds:
        """The first replica's seeds. The others add their ids."""
        if (epoch := (_reseedings["torch"], torch.default_generator.initial_seed())) != self._torch_epoch:
            self._torch_epoch, self._torch = epoch, digest(torch.get_rng_state()) >> 2
        if _reseedings["random"] != self._random[1]:
            self._random = _hash(random.getstate()), _reseedings["random"]
        if _reseedings["numpy"] != self._numpy[1]:
            state: Any = np.random.get_state(legacy=False)["state"]
            self._numpy = _hash([np.ravel(part).tolist() for part in state.values()]), _reseedings["numpy"]
        self._torch += self._replicas
        return self._torch, self._random, self._numpy


class Streams:
    """On a replica: switches the process's generators to the replica's streams, and back."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self._rank, self._device = rank, device
        self._accelerator = None if device.type == "cpu" else torch.get_device_module(device)
        self._origins: tuple[Origin | None, Origin | None] = None, None
        self._python_state = _twister_of(_python)
        self._python: tuple[bytes, Any] = b"", None
        self._numpy: Any = None
        self._saved: tuple[Any, ...] = ()

    def start(self, seeds: Seeds) -> None:
        """Switches to this replica's streams for one call."""
        if seeds[1:] != self._origins:
            self._restart(seeds[1], seeds[2])
        generator, on_device = torch.default_generator, None
        if self._accelerator:
            on_device = self._accelerator.get_rng_state(self._device)
            self._accelerator.manual_seed(seeds[0] + self._rank)
        self._saved = (
            generator.get_state(),
            self._switch_python(self._python),
            _numpy.get_bit_generator(),
            on_device,
        )
        generator.manual_seed(seeds[0] + self._rank)
        _numpy.set_bit_generator(self._numpy)

    def stop(self) -> None:
        """Switches back, if `start` was called."""
        if self._saved:
            (on_cpu, python, numpy, on_device), self._saved = self._saved, ()
            torch.default_generator.set_state(on_cpu)
            self._python = self._switch_python(python)
            _numpy.set_bit_generator(numpy)
            if self._accelerator:
                self._accelerator.set_rng_state(on_device, self._device)

    def _restart(self, python: Origin, numpy: Origin) -> None:
        if python != self._origins[0]:
            self._python = _twister_of(random.Random(python[0] + self._rank)).tobytes(), None
        if numpy != self._origins[1]:
            self._numpy = np.random.MT19937([numpy[0], self._rank])
        self._origins = python, numpy

    def _switch_python(self, new: tuple[bytes, Any]) -> tuple[bytes, Any]:
        old = self._python_state.tobytes(), _python.gauss_next
        self._python_state[:], _python.gauss_next = new
        return old


def _twister_of(generator: random.Random) -> memoryview:
    """The state of a generator, in place. `getstate` makes 625 integers, and would be a fifth of an empty call."""
    header = object.__basicsize__
    return view_bytes(generator, id(generator) + header, _random.Random.__basicsize__ - header)


def _hash(state: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(state).encode()) >> 2
