"""What surrounds a step on a mesh."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.utils.checkpoint import set_checkpoint_early_stop

from shoal import torch_internals
from shoal.cluster.grid import Grid
from shoal.mesh import guard
from shoal.mesh.device_mesh import distributed
from shoal.mesh.pieces import holds_first_copy
from shoal.runtime.interrupts import shield
from shoal.training.inventory import objects
from shoal.training.session import current_session
from shoal.values import scope


def call_step(grid: Grid, rank: int, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls the user's step, and leaves every model sharded, whatever the step has done."""
    session, has_failed = current_session(), True
    # How much of a block is recomputed would otherwise depend on the data, and with it the collectives of its layers.
    recomputing = set_checkpoint_early_stop(False) if 1 < grid.model < grid.size else nullcontext()
    with shield, distributed(grid, rank), guard.lifted(), _clipping_by_pieces(), recomputing:
        try:
            result = guard.whole_result(shield.exposed(fn, args, kwargs))
            if session is not None and session.inventory.sharded:
                session.replica.group.meet("the end of the step with a sharded model")
            has_failed = False
            return result
        finally:
            if session is not None:
                for module in objects(session.inventory.modules):
                    torch_internals.reset_fsdp(module)
                for module in objects(session.inventory.modules):
                    if isinstance(module, torch.nn.RNNBase):
                        module.__getstate__()  # This renews its own list of its weights, which has the gathered ones.
                # No position has them whole, so the others cannot be given the first's.
                for weight in objects(session.inventory.sharded) if has_failed else ():
                    weight.grad = None


@contextmanager
def _clipping_by_pieces() -> Iterator[None]:
    """PyTorch's `clip_grad_norm_` cannot mix plain tensors with DTensors, nor DTensors of different meshes."""
    module, norm_name, scaling_name = torch_internals.CLIPPING
    norm, scaling = getattr(module, norm_name), getattr(module, scaling_name)

    def total_norm(gradients: list[torch.Tensor], norm_type: float, error_if_nonfinite: bool, *rest: Any) -> Any:
        if not any(map(torch_internals.is_sharded, gradients)):
            return norm(gradients, norm_type, error_if_nonfinite, *rest)
        replica: Any = scope.current_replica()
        world = replica.group.world
        pieces = [torch_internals.local_part(each) for each in gradients if holds_first_copy(each)]
        pieces = [piece for piece in pieces if piece.numel()] or [torch_internals.local_part(gradients[0]).new_zeros(1)]
        own = norm(pieces, norm_type, False, *rest).double().reshape(1)
        norms = own.new_empty(world.size)
        world.gather_into("clip_grad_norm_()", own, norms)
        total = norm([norms], norm_type or 1.0, error_if_nonfinite, *rest) if math.isfinite(norm_type) else norms.max()
        return total.to(gradients[0].dtype)

    def scale_pieces(weights: Iterable[torch.Tensor], *args: Any) -> None:
        stand_ins = []
        for gradient in (weight.grad for weight in weights if weight.grad is not None):
            stand_ins.append(_Holder(torch_internals.local_part(gradient)))
        scaling(stand_ins, *args)

    vars(module).update({norm_name: total_norm, scaling_name: scale_pieces})
    try:
        yield
    finally:
        vars(module).update({norm_name: norm, scaling_name: scaling})


class _Holder:
    """All that clipping needs of a weight."""

    def __init__(self, gradient: torch.Tensor) -> None:
        self.grad = gradient
