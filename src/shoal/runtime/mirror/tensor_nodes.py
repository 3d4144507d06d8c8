"""Nodes for tensors and their storages. A storage has its own node, so that views stay views on a helper."""

import weakref
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any, NoReturn, final

import torch
from torch.utils.weak import WeakIdKeyDictionary

from shoal.runtime.memory import on_storage, whole_storage
from shoal.runtime.mirror.nodes import CONTENT, InstanceNode, Node, Scope
from shoal.runtime.mirror.writes import Stamp, Watch, is_as_stamped, stamp, unmark
from shoal.torch_internals import ACCUMULATION_HOOKS, COMPILER_ATTRIBUTES, TENSOR_HOOKS, version

LAYOUT, AUTOGRAD, GRADIENT = "<layout>", "<requires_grad>", "<grad>"
_DESCRIBED = (LAYOUT, AUTOGRAD, TENSOR_HOOKS, ACCUMULATION_HOOKS)
_COMPUTED = "computed"

Description = tuple[Any, Any, Any]
"""What shows a change to a tensor's layout, to its part in autograd, and to its class."""
_dtype_and_shape = attrgetter("dtype", "shape")
_autograd_state = attrgetter("requires_grad", "is_leaf", TENSOR_HOOKS, ACCUMULATION_HOOKS)


@final
class StorageNode(Node):
    """The bytes behind some tensors. The tensors' nodes poll its watch."""

    resident, has_links = True, False

    def __init__(self, storage: torch.UntypedStorage, *args: Any) -> None:
        super().__init__(storage, *args)
        self.watch = Watch.of(storage)
        self.seen_writes = -1
        self.watch.keeps_its_size |= self.scope is Scope.WEIGHT
        self.is_shared = False
        self.dtype = torch.uint8
        self.has_diverged = False
        """A step has left it different on each replica."""

    def keys(self) -> Iterable[Any]:
        return [CONTENT]

    def is_stale(self) -> bool:
        return self.is_new or (self.watch.writes != self.seen_writes and not self.is_shared)

    def take_snapshot(self) -> list[Any]:
        changed = self.is_stale()
        self.seen_writes = self.watch.writes
        return [CONTENT] if changed else []

    def constant(self) -> torch.Tensor | None:
        """The value of every element, if they all have the same."""
        values = whole_storage(self.get()).view(self.dtype)
        first = values[0].clone() if len(values) else values.new_zeros(())
        return first if bool((values == first).all()) else None

    def read(self, key: Any) -> Any:
        # Replicas' own storages may differ in size, so they can be filled but not overwritten.
        return self.constant() if self.has_diverged else whole_storage(self.get())

    @classmethod
    def write(cls, target: Any, key: Any, value: Any) -> None:
        if value.ndim == 0:
            whole_storage(target).view(value.dtype).fill_(value)
            return
        if target.nbytes() != len(value):
            unmark(whole_storage(target))
            target.resize_(len(value))
        whole_storage(target).copy_(value)


class TensorNode(InstanceNode):
    """A tensor with its gradient, hooks and attributes."""

    description: Description = (None, None, None)
    gradient_stamp: Stamp = None

    def keys(self) -> Iterable[Any]:
        return [*_DESCRIBED, GRADIENT, *super().keys()]

    def is_stale(self) -> bool:
        """It also polls the storage for writes."""
        tensor = self.get()
        if super().is_stale() or self._describe(tensor) != self.description:
            return True
        self.poll(tensor)
        return self._has_new_gradient(tensor)

    def poll(self, tensor: torch.Tensor) -> None:
        """Lets the storage's node know of any write."""

    def has_moved(self) -> bool:
        """Whether it has been given other memory or another shape since the snapshot."""
        return bool(self._describe(self.get())[0] != self.description[0])

    def is_written(self) -> bool:
        """Whether the values may differ from those in the snapshot."""
        return self.has_moved()

    def accept_writes(self) -> None:
        """Takes the values into the snapshot, because every replica is known to have written the same."""

    def take_snapshot(self) -> list[Any]:
        tensor = self.get()
        (layout, autograd, _), self.description = self.description, self._describe(tensor)
        changed: list[Any] = [LAYOUT] if layout != self.description[0] else []
        if autograd != self.description[1]:
            changed += _DESCRIBED[1:]
        if self._has_new_gradient(tensor):
            self.gradient_stamp = stamp(tensor.grad)
            changed.append(GRADIENT)
        return changed + super().take_snapshot()

    def release(self) -> None:
        storage = self.links.get(LAYOUT)
        super().release()
        self.links = {LAYOUT: storage} if storage else {}  # It tells whether replicas had different values here.
        self.description = TensorNode.description

    def read(self, key: Any) -> Any:
        return read_tensor_slot(self.get(), key) if key in (*_DESCRIBED, GRADIENT) else super().read(key)

    @classmethod
    def write(cls, target: Any, key: Any, value: Any) -> None:
        if key == LAYOUT:
            target.data = value if isinstance(value, torch.Tensor) else with_layout(value)
        elif key == AUTOGRAD:
            _write_autograd(target, value)
        elif key == GRADIENT:
            if target.is_leaf:
                target.grad = value if value is None else value.to(target.device)
        elif key in (TENSOR_HOOKS, ACCUMULATION_HOOKS):
            if value is not None:
                setattr(target, key, value)
        else:
            super().write(target, key, value)

    def _travelling(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if not key.startswith(COMPILER_ATTRIBUTES)]

    def _has_new_gradient(self, tensor: torch.Tensor) -> bool:
        return self.scope is Scope.WEIGHT and tensor.is_leaf and not is_as_stamped(tensor.grad, self.gradient_stamp)

    @abstractmethod
    def _describe(self, tensor: torch.Tensor) -> Description: ...


@final
class OrdinaryTensorNode(TensorNode):
    """A strided tensor."""

    @property
    def storage(self) -> StorageNode:
        """The node of its storage."""
        node: StorageNode = self.links[LAYOUT][0]  # type: ignore[assignment]
        return node

    def poll(self, tensor: torch.Tensor) -> None:
        storage = self.storage
        if not storage.is_shared:
            storage.watch.poll(tensor)

    def is_written(self) -> bool:
        tensor, storage = self.get(), self.storage
        if tensor.untyped_storage() is not storage.get():
            return True
        storage.watch.poll(tensor)
        return storage.watch.writes != storage.seen_writes

    def accept_writes(self) -> None:
        storage = self.storage
        storage.watch.poll(self.get())
        storage.seen_writes = storage.watch.writes

    def _describe(self, tensor: torch.Tensor) -> Description:
        return next(describe_all([tensor]))


@final
class UnusualTensorNode(TensorNode):
    """A sparse, quantized or wrapper tensor. It is watched by its version, and sent whole."""

    @property
    def needs_filling(self) -> bool:
        return self.get().is_leaf and self.get().grad is not None

    def read(self, key: Any) -> Any:
        return self.get().detach() if key == LAYOUT else super().read(key)

    def _describe(self, tensor: torch.Tensor) -> Description:
        return (version(tensor), tensor.dtype, tensor.device), _autograd_state(tensor), None


@final
class ShardedTensorNode(TensorNode):
    """A DTensor. Each replica has a piece of its own, which the script cannot change, so no values ever travel."""

    def read(self, key: Any) -> Any:
        return None if key == LAYOUT else self.get().grad if key == GRADIENT else super().read(key)

    def apply(self, key: Any, value: Any) -> None:
        if key != LAYOUT:
            super().apply(key, value)

    def _describe(self, tensor: torch.Tensor) -> Description:
        return (), _autograd_state(tensor), None


filled_like = WeakIdKeyDictionary()
"""The sharded tensors that the script has made, each with the one that it is like and the value of its elements."""


def describe_all(tensors: list[torch.Tensor]) -> Iterator[Description]:
    """The descriptions of ordinary tensors, made without running any Python for each."""
    storages = map(weakref.ref, map(torch.Tensor.untyped_storage, tensors))
    offsets, strides = map(torch.Tensor.storage_offset, tensors), map(torch.Tensor.stride, tensors)
    layouts = zip(storages, offsets, strides, map(_dtype_and_shape, tensors), strict=True)
    return zip(layouts, map(_autograd_state, tensors), map(type, tensors), strict=True)


def with_layout(layout: Any) -> torch.Tensor:
    """A tensor with the `LAYOUT` that the client sent. Its storage grows to fit, if the client's has."""
    unmark(whole_storage(layout[0]))
    return on_storage(*layout)


def read_tensor_slot(tensor: torch.Tensor, key: str) -> Any:
    """One of the slots that every ordinary tensor has."""
    if key == LAYOUT:
        return (tensor.untyped_storage(), tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
    if key == AUTOGRAD:
        return tensor.requires_grad if tensor.is_leaf else _COMPUTED
    if key == GRADIENT:
        return tensor.grad.detach() if tensor.is_leaf and tensor.grad is not None else None
    return getattr(tensor, key)


def tensor_slots(tensor: torch.Tensor) -> list[tuple[str, Any]]:
    """What has to be written into a new tensor that already has its layout."""
    keys = (AUTOGRAD, TENSOR_HOOKS, ACCUMULATION_HOOKS, GRADIENT)
    return [*((key, read_tensor_slot(tensor, key)) for key in keys), *tensor.__dict__.items()]


def _write_autograd(tensor: torch.Tensor, state: bool | str) -> None:
    if not tensor.is_leaf:
        if state == _COMPUTED:
            return
        tensor.detach_()
    tensor.requires_grad_(state is True)
    if state == _COMPUTED:
        with torch.inference_mode(False), torch.enable_grad():
            _ComputedOnClient.apply(tensor, torch.zeros((), requires_grad=True))  # type: ignore[no-untyped-call]


class _ComputedOnClient(torch.autograd.Function):
    """Stands for a graph that stayed on the client, so that a gradient cannot be lost in silence."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise RuntimeError(
            "backward() reached a tensor that was computed outside strategy.run, and its graph exists on the "
            "client only. Compute it inside the step, or detach() it."
        )
