"""The weights of sparse embeddings, which only the servers hold. Other processes fetch the rows that they need."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any, final

import torch
from torch.nn import functional

from shoal import nest, torch_internals
from shoal.parameter_server.layout import Layout, layout_of, sparse
from shoal.parameter_server.servers import Servers
from shoal.parameter_server.shards import Operation, Slot
from shoal.parameter_server.store import Copy, copies, reshaped
from shoal.parameter_server.tensors import OVERWRITES, Stored, is_in_place
from shoal.plain_data import Rows

WHOLE_LIMIT = 256 << 20
"""Bytes above which a table is never fetched whole unless that is asked for."""

_WINDOW = "_shoal_window"
_ELEMENTWISE = OVERWRITES | {"add_", "sub_", "mul_", "div_", "clamp_", "erfinv_", "lerp_"}
_ELEMENTWISE |= {"__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"}
_LOOKUPS = {func: inspect.signature(func) for func in (functional.embedding, functional.embedding_bag)}


@final
class StoredRows(Rows):
    """A stored tensor, or one in an optimizer's state that is laid out like it."""

    def __init__(self, servers: Servers, layout: Layout, slot: Slot = None, dtype: torch.dtype | None = None) -> None:
        self._servers, self._layout, self._slot = servers, layout, slot
        self.shape, self.dtype = torch.Size(layout.shape), dtype or layout.dtype

    def read(self, start: int, stop: int) -> torch.Tensor:
        stop = min(stop, self.shape[0])
        rows = torch.empty((stop - start, *self.shape[1:]), dtype=self.dtype, device="cpu")
        for chunk in self._layout.chunks(start, stop):
            for shard, first, end in self._layout.overlaps(*chunk):
                request = "read", shard.key, self._slot, first - shard.start, end - shard.start
                with self._servers.lock:
                    rows[first - start : end - start] = self._servers.ask({shard.server: [request]})[shard.server][0]
        return rows

    def write(self, start: int, rows: torch.Tensor) -> None:
        for chunk in self._layout.chunks(start, start + len(rows)):
            for shard, first, end in self._layout.overlaps(*chunk):
                request = "write", shard.key, self._slot, first - shard.start, rows[first - start : end - start]
                with self._servers.lock:
                    self._servers.ask({shard.server: [request]})

    def allocate(self, fill: torch.Tensor) -> None:
        """Makes the shards anew, with one value everywhere."""
        requests = defaultdict[int, list[Operation]](list)
        for shard in self._layout.shards:
            shape = shard.stop - shard.start, *self.shape[1:]
            requests[shard.server].append(("allocate", shard.key, self._slot, shape, fill.to(self.dtype)))
        with self._servers.lock:
            self._servers.ask(requests, waits_for_return=True)

    def replace(self, source: torch.Tensor | Rows) -> None:
        """Makes the shards anew, with these values."""
        if isinstance(source, torch.Tensor) and not any(source.stride()):
            self.allocate(source[(0,) * source.ndim])
            return
        self.allocate(torch.zeros(()))
        for start, stop in self._layout.chunks(0, self.shape[0]):
            self.write(start, source.read(start, stop) if isinstance(source, Rows) else source.detach()[start:stop])


def hollow(shape: Any, dtype: torch.dtype, device: Any = "cpu") -> torch.Tensor:
    """A tensor that takes no memory. Code that gets round `__torch_function__` reads NaN from it, not old values."""
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)


@final
class Table(Stored, torch.nn.Parameter):
    """A table, or a *window* on some of its rows, which is what `detach`, `data` and slicing give."""

    plain = torch.nn.Parameter

    @classmethod
    def _apply(cls, name: str, func: Callable[..., Any], types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        table = args[0] if args else kwargs.get("tensor")
        if func in _LOOKUPS:
            call = _LOOKUPS[func].bind(*args, **kwargs)
            if id(call.arguments["weight"]) in copies:
                return _embed(func, call)
        elif type(table) is Table and id(table.window()[0]) in copies:
            if (result := table._without_fetching(name, func, args[1:], kwargs)) is not NotImplemented:
                return result
            if is_in_place(name):
                return table._write(name, func, args[1:], kwargs)
        args, kwargs = nest.map_leaves(lambda leaf: leaf._fetch(name) if type(leaf) is Table else leaf, (args, kwargs))
        return func(*args, **kwargs)

    def window(self) -> tuple[torch.Tensor, int, int]:
        """The table, and the range of its rows that this stands for."""
        return self.__dict__.get(_WINDOW) or (self, 0, layout_of(self).shape[0])

    def rows(self) -> StoredRows:
        copy = copies[id(self.window()[0])]
        return StoredRows(copy.store.servers, copy.layout)

    def as_plain(self) -> Any:
        return self._fetch("copying") if _WINDOW in self.__dict__ else super().as_plain()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.dtype} {tuple(self.shape)} on parameter servers>"

    def _without_fetching(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        table, start, stop = self.window()
        index: Any = args[0] if args else None
        tracks_gradient = self.requires_grad and torch.is_grad_enabled()
        if name in ("detach", "data"):
            return _window(table, start, stop, self.shape)
        if name in ("zeros_like", "full_like"):  # Optimizers make their state with these.
            return func(torch.empty((), dtype=self.dtype), *args, **kwargs).expand(self.shape)
        if name in ("to", "cpu", "float", "double") and func(probe := hollow((), self.dtype), *args, **kwargs) is probe:
            return self
        if name in ("copy_", "data=") and type(index) is Table:
            other, *span = index.window()
            if other is table and span == [start, stop]:
                return self if name == "copy_" else None
        if name == "data=":
            if (index.shape, index.dtype) != (self.shape, self.dtype):
                raise reshaped(layout_of(table), index)
            self.detach().copy_(index)
            return None
        if name in ("__getitem__", "__setitem__") and self.ndim == 2 and type(index) in (int, slice):
            picked: Any = range(start, stop)[index]
            rows: range = range(picked, picked + 1) if type(picked) is int else picked
            shape = self.shape[1:] if type(index) is int else (len(rows), *self.shape[1:])
            if rows and rows.step == 1 and not tracks_gradient:
                window = _window(table, rows.start, rows.stop, shape)
                return window.copy_(torch.as_tensor(args[1])) if args[1:] else window
        if name == "__getitem__" and self.ndim == 2 and torch.is_tensor(index) and index.dtype is torch.int64:
            ids = index.where(index >= 0, index + stop - start) + start
            with torch.set_grad_enabled(tracks_gradient):
                return functional.embedding(ids, table)
        if name in ("data_ptr", "untyped_storage", "storage", "share_memory_"):
            raise TypeError(f"`{layout_of(table).name}` has no memory in this process. Use strategy.state_dict(model).")
        return NotImplemented

    def _fetch(self, use: str) -> torch.Tensor:
        table, start, stop = self.window()
        if type(table) is not Table:  # The strategy has been closed.
            return table.detach()[start:stop].view(self.shape)
        if self.nbytes > WHOLE_LIMIT or id(table) not in copies:
            raise RuntimeError(
                f"`{layout_of(table).name}` has {self.nbytes:,} bytes, and `{use}` would fetch them all from the "
                f"parameter servers{'' if id(table) in copies else ', which have ended'}. Look rows up with the layer, "
                "save it with shoal.Checkpoint, or call strategy.state_dict(model) for a whole copy."
            )
        values = self.rows().read(start, stop).view(self.shape).to(self.device)
        return _with_gradient(self, values, None, False) if self.requires_grad else values

    def _write(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        table, start, stop = self.window()
        copy, rows = copies[id(table)], self.rows()
        if not copy.store.writes_tables:
            raise RuntimeError(
                f"A step cannot write to `{copy.layout.name}` with `{name}`, because the table is on the parameter "
                "servers. Update it with an optimizer, or write to it on the coordinator."
            )
        copy.store.prepare_to_write()
        if name == "copy_" and type(args[0]) is not Table and args[0].shape == self.shape == rows.shape:
            rows.replace(args[0].detach())  # This also works when a lost server has left nothing to write to.
            return self
        is_chunked = name in _ELEMENTWISE and self.ndim == 2
        for first, end in copy.layout.chunks(start, stop) if is_chunked else [(start, stop)]:
            part = slice(first - start, end - start)
            if name in OVERWRITES:
                values = torch.empty((end - first, *rows.shape[1:]) if is_chunked else self.shape, dtype=self.dtype)
            else:
                values = (self.detach()[part] if is_chunked else self.detach())._fetch(name)  # type: ignore[attr-defined]
            others = [arg[part] if is_chunked and getattr(arg, "shape", ()) == self.shape else arg for arg in args]
            with torch.no_grad():
                func(**kwargs | {"tensor": values}) if kwargs.get("tensor") is self else func(values, *others, **kwargs)
            rows.write(first, values.view(end - first, *rows.shape[1:]))
        return self


def _window(table: torch.Tensor, start: int, stop: int, shape: Any) -> Table:
    window: Table = torch_internals.as_subclass(Table, hollow(shape, table.dtype, table.device), False)
    window.__dict__[_WINDOW] = table, start, stop
    return window


def _embed(func: Callable[..., torch.Tensor], call: inspect.BoundArguments) -> torch.Tensor:
    """Runs PyTorch's own lookup, on a table of only the rows that it touches."""
    call.apply_defaults()
    options = call.arguments
    table, max_norm, padding = options["weight"], options["max_norm"], options["padding_idx"]
    copy = copies[id(table)]
    ids, positions = torch.unique(options["input"], return_inverse=True)
    ids, length = ids.to("cpu", torch.int64), copy.layout.shape[0]
    if len(ids) and not 0 <= int(ids[0]) <= int(ids[-1]) < length:
        wrong = int(ids[0] if ids[0] < 0 else ids[-1])
        raise IndexError(f"The index {wrong} is out of range for `{copy.layout.name}`, which has {length} rows.")
    if padding is not None:
        padding = next(iter((ids == padding % length).nonzero().view(-1).tolist()), None)
    rows = _look_up(copy, ids, None if max_norm is None else (max_norm, options["norm_type"])).to(table.device)
    if table.requires_grad and torch.is_grad_enabled():
        rows = _with_gradient(table, rows, ids, options["sparse"])
    if func is functional.embedding and padding is None and not options["scale_grad_by_freq"]:
        return rows.index_select(0, positions.view(-1)).view(
            *positions.shape, rows.shape[1]
        )  # Its backward is quicker.
    positions = positions.to(options["input"].dtype)
    return func(
        **options | {"input": positions, "weight": rows, "padding_idx": padding, "max_norm": None, "sparse": False}
    )


def _look_up(copy: Copy, ids: torch.Tensor, renorm: tuple[float, float] | None) -> torch.Tensor:
    spans = [(shard, span) for shard, span in copy.layout.spans(ids) if span.start < span.stop]
    requests = defaultdict[int, list[Operation]](list)
    for shard, span in spans:
        requests[shard.server].append(("look_up", shard.key, ids[span] - shard.start, renorm))
    with copy.store.servers.lock:
        results = copy.store.servers.ask(requests)
        parts = [results[shard.server].pop(0) for shard, _ in spans]
        return torch.cat(parts) if parts else torch.empty((0, *copy.layout.shape[1:]), dtype=copy.layout.dtype)


class _WithGradient(torch.autograd.Function):
    """Makes fetched rows, or with no `ids` the whole table, pass their gradient to the table."""

    @staticmethod
    def forward(ctx: Any, table: Table, rows: torch.Tensor, ids: torch.Tensor | None, is_sparse: bool) -> torch.Tensor:
        ctx.arguments = table.shape, ids, is_sparse
        return rows.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (shape, ids, is_sparse), gradient = ctx.arguments, gradients[0]
        if ids is not None:
            gradient = torch_internals.eagerly(sparse)(ids[None].to(gradient.device), gradient, shape)
        return gradient if is_sparse else gradient.to_dense(), None, None, None


_with_gradient: Callable[..., torch.Tensor] = _WithGradient.apply
