"""A `torch.distributed` process group on one of Shoal's groups. Each call has ended when it returns."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, final

import torch
import torch.distributed as dist

from shoal import torch_internals
from shoal.collectives.group import Group

NAME = "shoal"

_Base: Any = dist.ProcessGroup  # Its signatures differ from one version of PyTorch to the next.
_Op = dist.ReduceOp
_COMBINATIONS: list[tuple[Any, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]]] = [
    *((_Op.MAX, torch.maximum), (_Op.MIN, torch.minimum), (_Op.PRODUCT, torch.mul)),
    *((_Op.BAND, torch.bitwise_and), (_Op.BOR, torch.bitwise_or), (_Op.BXOR, torch.bitwise_xor)),
]
Tensors = Sequence[torch.Tensor]


@final
class ProcessGroup(_Base):  # type: ignore[misc]
    """It has every collective. `send` and `recv` are refused, since a group's members act together."""

    def __init__(self, rank: int, size: int, find_group: Callable[[], Group], name: str = "") -> None:
        super().__init__(rank, size)
        self._find_group, self._name = find_group, name

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def allreduce(self, tensors: Any, options: Any = None) -> Any:
        tensors = [tensors] if isinstance(tensors, torch.Tensor) else tensors
        for tensor in tensors:
            self._reduce(tensor, _op_of(options))
        return torch_internals.finished_work(tensors)

    allreduce_coalesced = reduce = allreduce

    def broadcast(self, tensors: Tensors, options: Any) -> Any:
        for tensor in tensors:
            with _writing(tensor) as vector:
                group = self._find_group()
                group.broadcast(group.sized("broadcast", vector), vector, options.rootRank)
        return torch_internals.finished_work(tensors)

    def barrier(self, opts: Any = None) -> Any:
        self._find_group().meet("barrier")
        return torch_internals.finished_work([])

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, options: Any = None) -> Any:
        for targets, source in zip(outputs, inputs, strict=True):
            _copy_all(targets, self._find_group().all_gather("all_gather", source))
        return torch_internals.finished_work(outputs)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, options: Any) -> Any:
        parts = self._find_group().all_gather("gather", inputs[0])
        if self.rank() == options.rootRank:
            _copy_all(outputs[0], parts)
        return torch_internals.finished_work(outputs)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], options: Any) -> Any:
        is_root, (target,) = self.rank() == options.rootRank, outputs
        parts = torch.stack(list(inputs[0])) if is_root else target.new_empty(self.size(), *target.shape)
        self.broadcast([parts], options)
        _copy_all(outputs, [parts[self.rank()]])
        return torch_internals.finished_work(outputs)

    def all_gather_single(self, output: torch.Tensor, source: torch.Tensor, options: Any = None) -> Any:
        with _writing(output) as vector:
            group = self._find_group()
            group.gather_into(group.sized("all_gather", source), _reading(source), vector)
        return torch_internals.finished_work([output])

    def reduce_scatter_single(self, output: torch.Tensor, source: torch.Tensor, options: Any) -> Any:
        with _writing(output) as vector:
            if _op_of(options) in (_Op.SUM, _Op.AVG):
                group = self._find_group()
                group.sum_scatter(group.sized("reduce_scatter", source), _reading(source), vector)
                self._average_if_asked(vector, _op_of(options))
            else:
                self._reduce(whole := _reading(source).clone(), _op_of(options))
                vector.copy_(whole.view(self.size(), -1)[self.rank()])
        return torch_internals.finished_work([output])

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], options: Any) -> Any:
        return self.reduce_scatter_single_coalesced(outputs, [torch.stack(list(parts)) for parts in inputs], options)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, options: Any = None) -> Any:
        for output, source in zip(outputs, inputs, strict=True):
            self.all_gather_single(output, source)
        return torch_internals.finished_work(outputs)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, options: Any) -> Any:
        for output, source in zip(outputs, inputs, strict=True):
            self.reduce_scatter_single(output, source, options)
        return torch_internals.finished_work(outputs)

    def alltoall(self, outputs: Tensors, inputs: Tensors, options: Any = None) -> Any:
        for receiver, source in enumerate(inputs):
            parts = self._find_group().all_gather("all_to_all", source)
            if receiver == self.rank():
                _copy_all(outputs, parts)
        return torch_internals.finished_work(outputs)

    def all_to_all_single(
        self, output: torch.Tensor, source: torch.Tensor, taken: list[int], given: list[int], options: Any = None
    ) -> Any:
        def split(tensor: torch.Tensor, sizes: list[int]) -> Tensors:
            return tensor.detach().split(sizes) if sizes else tensor.detach().tensor_split(self.size())

        self.alltoall(split(output, taken), split(source, given))
        return torch_internals.finished_work([output])

    # Their names before PyTorch 2.13.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def send(self, *args: Any) -> Any:
        raise NotImplementedError("The shoal backend has no send or recv. Use dist.new_group(backend='gloo') for them.")

    recv = recv_anysource = send

    def _reduce(self, tensor: torch.Tensor, op: Any) -> None:
        group, call = self._find_group(), "all_reduce"
        if tensor.is_sparse:
            indices, values = (group.all_gather(call, part) for part in torch_internals.sparse_parts(tensor))
            joined = torch.cat(indices, 1), torch.cat(values)
            with torch.no_grad():
                tensor.copy_(torch.sparse_coo_tensor(*joined, tensor.shape, check_invariants=False))
            return
        with _writing(tensor) as vector:
            if op in (_Op.SUM, _Op.AVG):
                group.sum_into(group.sized(call, vector), vector, vector)
                self._average_if_asked(vector, op)
            elif combine := next((combine for known, combine in _COMBINATIONS if op == known), None):
                vector.copy_(functools.reduce(combine, group.all_gather(call, vector)))
            else:
                raise ValueError(f"The shoal backend cannot reduce by {op}. Scale the tensor first, and use SUM.")

    def _average_if_asked(self, total: torch.Tensor, op: Any) -> None:
        if op == _Op.AVG:
            total.div_(self.size(), rounding_mode=None if total.is_floating_point() or total.is_complex() else "trunc")


def _op_of(options: Any) -> Any:
    op = _Op.SUM if options is None else getattr(options, "reduceOp", options)
    return getattr(op, "op", op)


def _reading(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().view(-1)


@contextmanager
def _writing(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """A contiguous vector whose values end up in the tensor, without counting as a change that autograd minds."""
    vector = _reading(tensor.data)
    yield vector
    if not tensor.is_contiguous():
        tensor.data.copy_(vector.view(tensor.shape))


def _copy_all(targets: Tensors, sources: Tensors) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.data.copy_(source.view(target.shape))
