"""Where Shoal steps into PyTorch: hooks on every optimizer, and four functions that it wraps while a step runs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shoal import torch_internals
from shoal.torch_internals import MEAN_REDUCTION, eagerly
from shoal.training import embeddings, losses
from shoal.training.gradients import UNREDUCED, has_deferred_gradient
from shoal.training.session import current_session
from shoal.training.updates import HookResult
from shoal.values.enums import ReduceOp


class Interception:
    """There is one in a process, made when it first becomes one of several replicas."""

    def __init__(self) -> None:
        register_optimizer_step_pre_hook(eagerly(_before_step))
        register_optimizer_step_post_hook(eagerly(_after_step))
        places: list[tuple[Any, str, Callable[..., Any]]] = [
            (torch.autograd, "backward", _reducing),
            (torch, "embedding", _keeping_rows),
            *((module, name, _weighting) for module, name in torch_internals.LOSS_KERNELS),
        ]
        self._originals = [(vars(module), name, getattr(module, name)) for module, name, _ in places]
        self._wrappers = [(vars(module), name, wrap(getattr(module, name))) for module, name, wrap in places]

    def start(self) -> None:
        """Puts the wrappers in place."""
        for namespace, name, wrapper in self._wrappers:
            namespace[name] = wrapper

    def stop(self) -> None:
        """Puts PyTorch's own functions back."""
        for namespace, name, original in self._originals:
            namespace[name] = original


interception = functools.cache(Interception)


def _reducing(backward: Callable[..., None]) -> Any:
    """Hooks on gradients cannot tell where a backward pass ends, but the outermost call to `backward` can."""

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
        session = current_session()
        if session is None or session.gradients.is_in_backward:  # Reentrant checkpointing nests passes.
            run()
        elif create_graph:
            raise ValueError(
                "backward(create_graph=True) would give gradients whose graph covers one replica only. Use "
                "torch.autograd.grad(..., create_graph=True), and get_replica_context().all_reduce, which is "
                "differentiable."
            )
        else:
            session.gradients.backward(session.inventory, run)

    return eagerly(reducing_backward)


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
        session = current_session()
        if (
            session is None
            or len(args) < 5
            or args[3] != MEAN_REDUCTION
            or args[1].is_floating_point()  # Targets that are probabilities count by examples.
            or session.replica.loss_reduction is not ReduceOp.MEAN
            or torch_internals.in_function_transform()
        ):
            return kernel(*args, **kwargs)
        if torch.compiler.is_compiling() or not session.replica.group.is_on_cpus:
            return losses.weighted_loss_on_device(kernel, *args[:3], *args[4:])
        return losses.weighted_loss(session.replica, kernel, *args[:3], *args[4:])

    return weighting_kernel


def _keeping_rows(embedding: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(embedding)
    def row_keeping_embedding(*args: Any, **kwargs: Any) -> torch.Tensor:
        session = None if torch.compiler.is_compiling() else current_session()
        if (
            session is None
            or len(args) != 5
            or any(args[3:])  # It scales by frequency, or is sparse already.
            or id(args[0]) not in session.inventory.weight_by_id
            or not embeddings.is_worth_it(*args[:2])
        ):
            return embedding(*args, **kwargs)
        return embeddings.look_up(*args[:3], _wants_rows)

    return row_keeping_embedding


def _wants_rows(table_id: int) -> bool:
    session = current_session()
    return session is not None and session.gradients.takes_rows(table_id)
