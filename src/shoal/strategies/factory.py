"""Choosing a strategy by name, as from a command line."""

import difflib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

from shoal.collectives.communication import CommunicationImplementation, CommunicationOptions
from shoal.collectives.cross_device_ops import (
    CrossDeviceOps,
    HierarchicalCopyAllReduce,
    NcclAllReduce,
    ReductionToOneDevice,
    SharedMemoryAllReduce,
)
from shoal.runtime.devices import accelerators
from shoal.strategies.base import Strategy
from shoal.strategies.central_storage import CentralStorageStrategy
from shoal.strategies.default import default_strategy
from shoal.strategies.mirrored import MirroredStrategy
from shoal.strategies.multi_worker import MultiWorkerMirroredStrategy
from shoal.strategies.one_device import OneDeviceStrategy
from shoal.strategies.parameter_server import ParameterServerStrategy

T = TypeVar("T")

_ALGORITHMS: dict[str, type[CrossDeviceOps]] = {
    "nccl": NcclAllReduce,
    "hierarchical_copy": HierarchicalCopyAllReduce,
    "shared_memory": SharedMemoryAllReduce,
    "reduction_to_one_device": ReductionToOneDevice,
}


class _Options:
    """The factory's options. Each strategy takes those that apply to it, and any that is left is an error."""

    def __init__(self, name: str, num_gpus: int | None, all_reduce_alg: str | None, num_packs: int) -> None:
        self._name, self._num_gpus = name, num_gpus
        self._all_reduce_alg, self._num_packs = all_reduce_alg, num_packs

    def devices(self, cpu_replicas: int) -> list[str]:
        count = len(accelerators()) if self._num_gpus is None else self._num_gpus
        return [f"gpu:{index}" for index in range(count)] or [f"cpu:{index}" for index in range(cpu_replicas)]

    def one_device(self) -> str:
        if (self._num_gpus or 0) > 1:
            raise ValueError(f"'{self._name}' uses one device, and num_gpus is {self._num_gpus}. Use 'mirrored'.")
        return self.devices(1)[0]

    def cross_device_ops(self) -> CrossDeviceOps | None:
        if self._all_reduce_alg is None:
            return None
        ops = _look_up("all_reduce_alg", self._all_reduce_alg, _ALGORITHMS)(num_packs=self._num_packs)
        self._all_reduce_alg, self._num_packs = None, 1
        return ops

    def communication(self) -> CommunicationOptions:
        choices = {choice.value: choice for choice in CommunicationImplementation}
        implementation = _look_up("all_reduce_alg", self._all_reduce_alg or "auto", choices)
        self._all_reduce_alg = None
        return CommunicationOptions(implementation=implementation)

    def devices_if_counted(self) -> list[str] | None:
        """A task of a cluster has one CPU replica if it is to use no GPU."""
        return None if self._num_gpus is None else self.devices(1)

    def check_none_is_left(self) -> None:
        if self._all_reduce_alg is not None:
            raise ValueError(f"all_reduce_alg={self._all_reduce_alg!r} does not apply to '{self._name}'. Leave it out.")
        if self._num_packs != 1:
            raise ValueError(
                f"num_packs={self._num_packs!r} applies only to 'mirrored' with an all_reduce_alg. "
                "Choose one, or leave num_packs out."
            )


def _build_mesh(*arguments: Any) -> Strategy:
    from shoal.strategies.mesh import MeshStrategy  # DTensor takes a second to import.

    return MeshStrategy(*arguments)


def _build_tpu() -> Strategy:
    from shoal.strategies.tpu import TPUStrategy

    return TPUStrategy()


Recipe = tuple[Callable[..., Strategy | None], list[Any]]
"""What to call, and with which arguments."""

_RECIPES: dict[str, Callable[[_Options, int], Recipe]] = {
    "off": lambda options, _: (lambda device: None, [options.one_device()]),
    "default": lambda options, _: (lambda device: default_strategy(), [options.one_device()]),
    "one_device": lambda options, _: (OneDeviceStrategy, [options.one_device()]),
    "mirrored": lambda options, cpus: (MirroredStrategy, [options.devices(cpus), options.cross_device_ops()]),
    "multi_worker_mirrored": lambda options, _: (
        partial(MultiWorkerMirroredStrategy, devices=options.devices_if_counted()),
        [None, options.communication()],
    ),
    "mesh": lambda options, cpus: (_build_mesh, [options.devices(cpus), options.cross_device_ops()]),
    "tpu": lambda options, _: (_build_tpu, []),
    "parameter_server": lambda options, _: (ParameterServerStrategy, []),
    "central_storage": lambda options, cpus: (CentralStorageStrategy, [options.devices(cpus)]),
}


def get_distribution_strategy(
    distribution_strategy: str = "mirrored",
    num_gpus: int | None = None,
    all_reduce_alg: str | None = None,
    num_packs: int = 1,
) -> Strategy | None:
    """Builds a strategy from options that a command line can give. Names may be in any letter case.

    Args:
        distribution_strategy: `off` (which returns None), `default`, `one_device`, `mirrored`,
            `multi_worker_mirrored`, `central_storage`, `parameter_server`, `mesh` or `tpu` (every core).
        num_gpus: How many accelerators this task uses, by default all. With none, there is one CPU replica.
        all_reduce_alg: For `mirrored`: `nccl`, `hierarchical_copy`, `shared_memory` or `reduction_to_one_device`.
            For `multi_worker_mirrored`: `ring` or `nccl`.
        num_packs: For an `all_reduce_alg`: into how many tensors gradients are joined, or 0 for no joining.

    Raises:
        ValueError: An option is unknown, or does not apply to the strategy.
    """
    build, arguments = recipe_for(distribution_strategy, num_gpus, all_reduce_alg, num_packs)
    return build(*arguments)


def recipe_for(name: str, num_gpus: int | None, all_reduce_alg: str | None, num_packs: int, cpus: int = 1) -> Recipe:
    """Checks the factory's options without looking for the devices. With no GPU there are `cpus` replicas."""
    if num_gpus is not None and (type(num_gpus) is not int or num_gpus < 0):
        raise ValueError(f"num_gpus={num_gpus!r} is not valid. Give a whole number, 0 for the CPU, or None for all.")
    options = _Options(name, num_gpus, all_reduce_alg, num_packs)
    recipe = _look_up("distribution_strategy", name, _RECIPES)(options, cpus)
    options.check_none_is_left()
    return recipe


def get_strategy_scope(strategy: Strategy | None) -> AbstractContextManager[Any]:
    """The strategy's scope. For None, which is what `off` gives, a block that does nothing."""
    return nullcontext() if strategy is None else strategy.scope()


def _look_up(option: str, name: object, table: dict[str, T]) -> T:
    key = str(name).strip().lower().replace("-", "_")
    if key not in table:
        near = difflib.get_close_matches(key, table, n=1)
        hint = f"Did you mean {near[0]!r}? " if near else ""
        raise ValueError(f"{option}={name!r} is unknown. {hint}The choices are {', '.join(map(repr, table))}.")
    return table[key]
