"""Putting modules and optimizers on a replica's device."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.modules import module as hooks
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shoal.values import scope


class Placement:
    """For the replica that a client hosts."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._placed: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()

    @contextmanager
    def placing(self) -> Iterator[None]:
        """Moves each parameter and buffer as it is registered. Other tensors, such as a dataset's, stay put."""
        owner = scope.current_strategy()

        def place(module: torch.nn.Module, name: str, tensor: torch.Tensor | None) -> None:
            if tensor is not None and scope.state.strategy is owner and scope.current_replica() is None:
                self._placed[id(module)] = module
                if self._device.type != "cpu" and not (tensor.is_meta or torch.nn.parameter.is_lazy(tensor)):
                    tensor.data = tensor.data.to(self._device)

        with (
            hooks.register_module_parameter_registration_hook(place),
            hooks.register_module_buffer_registration_hook(place),
        ):
            yield

    def has_placed(self, value: object) -> bool:
        """Whether `value` is a parameter or buffer of a module that was built under `placing`."""
        modules = self._placed.values()
        return any(value is own for module in modules for own in (*module.parameters(False), *module.buffers(False)))

    def adopt(self, owner: Any, *_: object) -> None:
        """Moves a module or an optimizer that was built elsewhere."""
        if isinstance(owner, torch.nn.Module):
            owner.to(self._device)
        elif owner.state:
            owner.load_state_dict(owner.state_dict())  # This puts each parameter's state where the parameter is.

    def adopting(self) -> ExitStack:
        """A block in which each module that is called, and each optimizer that steps, is adopted."""
        stack = ExitStack()
        stack.enter_context(hooks.register_module_forward_pre_hook(self.adopt))
        stack.enter_context(register_optimizer_step_pre_hook(self.adopt))
        return stack
