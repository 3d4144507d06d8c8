"""The three places where Shoal steps into PyTorch. Outside a step they change nothing.

Hooks on gradients cannot tell where a backward pass ends, so the outermost call to `backward` is wrapped.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from shoal import torch_internals
from shoal.torch_internals import MEAN_REDUCTION, eagerly
from shoal.training import losses
from shoal.training.gradients import UNREDUCED, has_deferred_gradient
from shoal.training.session import current_session
from shoal.training.updates import HookResult
from shoal.values.enums import ReduceOp


@functools.cache
def install() -> None:
    """Called when a process first becomes one of several replicas."""
    torch.autograd.backward = _reducing(torch.autograd.backward)
    register_optimizer_step_pre_hook(eagerly(_before_step))
    register_optimizer_step_post_hook(eagerly(_after_step))
    for module, name in torch_internals.LOSS_KERNELS:
        setattr(module, name, _weighting(getattr(module, name)))


def _reducing(backward: Callable[..., None]) -> Any:
    @functools.wraps(backward)
    def reducing_backward(
        tensors: Any,
        grad_tensors: Any = None,
        retain_graph: Any = None,
        create_graph: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        run = functools.partial(backward, tensors, grad_tensors, retain_graph, create_graph, *args, **kwargs)
        if torch.compiler.is_compiling() or current_session() is not None:
            eagerly(_backward_in_step)(run, create_graph)
        else:
            run()

    return reducing_backward


def _backward_in_step(run: Callable[[], None], create_graph: bool) -> None:
    session = current_session()
    if session is None or session.is_in_backward:  # Reentrant checkpointing runs passes within the pass.
        run()
        return
    if create_graph:
        raise ValueError(
            "backward(create_graph=True) would give gradients whose graph covers one replica only. Use "
            "torch.autograd.grad(..., create_graph=True), and get_replica_context().all_reduce, which is differentiable."
        )
    session.is_in_backward = True
    try:
        session.gradients.backward(session.inventory, run)
    finally:
        session.is_in_backward = False


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> HookResult:
    if (session := current_session()) is not None:
        return session.updates.before_step(session.inventory, optimizer, args, kwargs)
    if any(has_deferred_gradient(weight) for group in optimizer.param_groups for weight in group["params"]):
        raise RuntimeError(UNREDUCED)
    return None


def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (session := current_session()) is not None:
        session.updates.after_step()


def _weighting(kernel: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(kernel)
    def weighting_kernel(*args: Any, **kwargs: Any) -> torch.Tensor:
        session = None if torch.compiler.is_compiling() else current_session()
        if (
            session is None
            or len(args) < 5
            or args[3] != MEAN_REDUCTION
            or args[1].is_floating_point()  # Targets that are probabilities count by examples.
            or session.replica.loss_reduction is not ReduceOp.MEAN
            or torch_internals.in_function_transform()
        ):
            return kernel(*args, **kwargs)
        return losses.weighted_loss(session.replica, kernel, *args[:3], *args[4:])

    return weighting_kernel
