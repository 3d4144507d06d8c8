"""Putting modules and optimizers on a replica's device."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.modules import module as hooks
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shoal.torch_internals import is_sharded
from shoal.values import scope


class Placement:
    """For the replica that a client hosts."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._placed: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self._blanks: weakref.WeakKeyDictionary[torch.nn.Module, set[str]] = weakref.WeakKeyDictionary()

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
            _drawing_on_the_cpu() if self._device.type != "cpu" else nullcontext(),
        ):
            yield

    def has_placed(self, value: object) -> bool:
        """Whether `value` is a parameter or buffer of a module that was built under `placing`."""
        modules = self._placed.values()
        return any(value is own for module in modules for own in (*module.parameters(False), *module.buffers(False)))

    def note_blanks(self, model: torch.nn.Module, names: Iterable[str]) -> None:
        """These tensors came from the meta device, and nothing has filled them."""
        if names := set(names):
            self._blanks[model] = names

    def forget_blanks(self, loaded: Any) -> None:
        """Its `state_dict` has been loaded."""
        if isinstance(loaded, torch.nn.Module) and loaded in self._blanks:
            self.note_blanks(loaded, self._blanks.pop(loaded) - loaded.state_dict().keys())

    def check_none_is_blank(self) -> None:
        for model, names in list(self._blanks.items()) if self._blanks else ():
            raise RuntimeError(
                f"A {type(model).__name__} was built on the meta device, and nothing gives {sorted(names)[:5]} values. "
                "Call strategy.load_weights, give their modules a reset_parameters method, or build them on the CPU."
            )

    def adopt(self, owner: Any, *_: object) -> None:
        """Moves a module or an optimizer that was built elsewhere."""
        if isinstance(owner, torch.nn.Module):
            if not any(weight.is_meta or is_sharded(weight) for weight in owner.parameters()):
                owner.to(self._device)
        elif owner.state and not any(map(is_sharded, dict.keys(owner.state))):
            owner.load_state_dict(owner.state_dict())  # This puts each parameter's state where the parameter is.

    def adopting(self) -> ExitStack:
        """A block in which each module that is called, and each optimizer that steps, is adopted."""
        stack = ExitStack()
        stack.enter_context(hooks.register_module_forward_pre_hook(self.adopt))
        stack.enter_context(register_optimizer_step_pre_hook(self.adopt))
        return stack


@contextmanager
def _drawing_on_the_cpu() -> Iterator[None]:
    """Layers are initialised after they are registered. A seed must still give the weights that it gives anywhere."""

    def on_cpu(fill: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def fill_from_the_cpu(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            if tensor.is_cpu or tensor.is_meta or kwargs.get("generator") or scope.current_replica() is not None:
                return fill(tensor, *args, **kwargs)
            return tensor.copy_(fill(torch.empty_like(tensor, device="cpu"), *args, **kwargs))

        return fill_from_the_cpu

    with ExitStack() as stack:
        for name in ("uniform_", "normal_"):
            if name not in vars(torch.Tensor):  # An outer scope has not done so already.
                setattr(torch.Tensor, name, on_cpu(getattr(torch.Tensor, name)))
                stack.callback(delattr, torch.Tensor, name)
        yield
