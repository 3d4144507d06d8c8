"""A random stream for each replica, which leaves the client's own streams untouched.

A call's seeds follow from the client's generators as they were when last seeded, and the number of calls since.
"""

import functools
import random
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import xxhash

from shoal import torch_internals
from shoal.runtime.memory import digest
from shoal.values import scope

Seeds = tuple[int, int, int, int]
"""For PyTorch and for `random`; then for NumPy, with the number of times that it has been seeded."""

_reseedings: Counter[str] = Counter()


def generators() -> list[object]:
    """The process's own generators. A step that refers to one means its replica's."""
    return [torch.default_generator, random.random.__self__, np.random.rand.__self__]  # type: ignore[attr-defined]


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

    for library, (module, name) in {
        "torch": torch_internals.SEEDING,
        "random": (random, "seed"),
        "numpy": (np.random, "seed"),
    }.items():
        setattr(module, name, counted(library, getattr(module, name)))


class SeedSequence:
    """On the client: the seeds of one call after another."""

    def __init__(self, replicas: int) -> None:
        _count_reseedings()
        self._replicas = replicas
        self._torch = self._random = self._numpy = 0
        self._torch_epoch: object = None
        self._random_epoch = self._numpy_epoch = -1

    def next(self) -> Seeds:
        """The first replica's seeds. The others add their ids."""
        if (epoch := (_reseedings["torch"], torch.default_generator.initial_seed())) != self._torch_epoch:
            self._torch_epoch, self._torch = epoch, digest(torch.get_rng_state()) >> 2
        if _reseedings["random"] != self._random_epoch:
            self._random_epoch, self._random = _reseedings["random"], _hash(random.getstate())
        if _reseedings["numpy"] != self._numpy_epoch:
            state: Any = np.random.get_state(legacy=False)["state"]
            self._numpy_epoch, self._numpy = (
                _reseedings["numpy"],
                _hash([np.ravel(part).tolist() for part in state.values()]),
            )
        self._torch += self._replicas
        self._random += self._replicas
        return self._torch, self._random, self._numpy, self._numpy_epoch


class Streams:
    """On a replica: switches the process's generators to the replica's streams, and back."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self._rank, self._device = rank, device
        self._accelerator = None if device.type == "cpu" else torch.get_device_module(device)
        self._python: random.Random = random.random.__self__  # type: ignore[attr-defined]
        self._numpy: Any = None
        self._numpy_origin: object = None

    def save(self) -> tuple[Any, ...]:
        """The state of the process's own streams."""
        on_device = self._accelerator and self._accelerator.get_rng_state(self._device)
        return (
            torch.default_generator.get_state(),
            self._python.getstate(),
            np.random.get_bit_generator(),
            on_device,
        )

    def restore(self, saved: tuple[Any, ...]) -> None:
        """Goes back to what `save` returned."""
        torch.default_generator.set_state(saved[0])
        self._python.setstate(saved[1])
        np.random.set_bit_generator(saved[2])
        if self._accelerator:
            self._accelerator.set_rng_state(saved[3], self._device)

    def start(self, seeds: Seeds) -> None:
        """Switches to this replica's streams for one call."""
        torch.default_generator.manual_seed(seeds[0] + self._rank)
        self._python.seed(seeds[1] + self._rank)
        if seeds[2:] != self._numpy_origin:  # NumPy is slow to seed, so its stream runs on from call to call.
            self._numpy_origin, self._numpy = seeds[2:], np.random.MT19937([seeds[2], self._rank])
        np.random.set_bit_generator(self._numpy)
        if self._accelerator:
            self._accelerator.manual_seed(seeds[0] + self._rank)


def _hash(state: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(state).encode()) >> 2
