"""A process for each position of a mesh, over which batches and models are split."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, final

import torch
from torch.distributed.device_mesh import DeviceMesh

from shoal import torch_internals
from shoal.collectives.cross_device_ops import CrossDeviceOps
from shoal.mesh import guard, plans, sharding, states
from shoal.mesh.device_mesh import device_mesh
from shoal.mesh.pieces import ShardedRows
from shoal.mesh.stepping import call_step
from shoal.runtime.devices import DeviceLike
from shoal.strategies.base import Strategy
from shoal.strategies.setup import join_mesh
from shoal.values.enums import ReduceOp


class MeshedStrategy(Strategy):
    """What strategies on a mesh have in common."""

    @property
    def mesh(self) -> DeviceMesh:
        """PyTorch's view of the mesh. Collectives on it belong inside a step."""
        return device_mesh(self._grid, self._rank, self.device.type)

    def _shard(self, model: torch.nn.Module, plan: Mapping[str, Any] | None) -> Sequence[str]:
        styles = plans.styles_of(model, plan, self._grid)
        if not self._grid.splits_models:
            return super()._shard(model, None)
        plans.check_can_be_sharded(model)
        guard.install()
        start = self._tasks.exchange("strategy.shard", torch.get_rng_state())[0]
        blank, end = self._run_for_client(sharding.shard, model, tuple(plans.blocks_of(model)), styles, start)
        torch.set_rng_state(end.cpu())
        return tuple(blank)

    def _call_step(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return call_step(self._grid, self._rank, fn, args, kwargs)

    def _state_of(self, obj: Any) -> Any:
        return states.state_of(self._run_for_client, obj)

    def _load_state(self, obj: Any, state: Any) -> None:
        states.load_state(self._run_for_client, obj, state)
        self._placement.forget_blanks(obj)

    def _gradients_of(self, weights: Sequence[torch.Tensor]) -> list[Any]:
        plain = iter(super()._gradients_of([weight for weight in weights if not torch_internals.is_sharded(weight)]))
        return [
            self._sharded_gradient(weight) if torch_internals.is_sharded(weight) else next(plain) for weight in weights
        ]

    def _set_gradients(self, weights: Sequence[torch.Tensor], gradients: Sequence[Any]) -> None:
        plain = []
        for weight, gradient in zip(weights, gradients, strict=True):
            if gradient is not None and torch_internals.is_sharded(weight):
                ShardedRows(self._run_for_client, weight, of_gradient=True).write(gradient)
            else:
                plain.append((weight, gradient))
        super()._set_gradients([weight for weight, _ in plain], [gradient for _, gradient in plain])

    def _sharded_gradient(self, weight: torch.Tensor) -> ShardedRows | None:
        return None if weight.grad is None else ShardedRows(self._run_for_client, weight, of_gradient=True)

    def __repr__(self) -> str:
        sizes = {name: size for name, size in self._grid._asdict().items() if size > 1} or {"batch": 1}
        return f"{type(self).__name__}(mesh={sizes})"


@final
class MeshStrategy(MeshedStrategy):
    """Trains on a mesh of devices, from one client or on every task of a cluster.

    Args:
        devices: This task's, for a mesh with the one dimension `batch`. By default every accelerator.
        cross_device_ops: As for `MirroredStrategy`, on one machine and a mesh of `batch` alone.
        mesh: The size of any of `batch`, `shard` and `model`, of which one may be -1, or a `DeviceMesh` with such
            dimensions. The first two split a batch, and `shard()` splits a model over the last two.
        device: With `mesh`: put every position on this one, rather than one on each accelerator.
        loss_reduction: As for `MirroredStrategy`.
    """

    def __init__(
        self,
        devices: Iterable[DeviceLike] | None = None,
        cross_device_ops: CrossDeviceOps | None = None,
        *,
        mesh: Mapping[str, int] | DeviceMesh | None = None,
        device: DeviceLike | None = None,
        loss_reduction: ReduceOp | str = "mean",
    ) -> None:
        if mesh is not None and devices:
            raise ValueError("MeshStrategy was given both devices and a mesh. Give one of them.")
        if isinstance(mesh, DeviceMesh):
            device = device or ("cpu" if mesh.device_type == "cpu" else None)
            mesh = dict(zip(mesh.mesh_dim_names or ["(unnamed)"] * mesh.ndim, mesh.shape, strict=True))
        if not isinstance(mesh, Mapping | None):
            raise TypeError(f"mesh={mesh!r} is not valid. Write, for example, {{'batch': 2, 'shard': 2}}.")
        join_mesh(self, devices or None, cross_device_ops, mesh or {"batch": -1}, device, loss_reduction)
