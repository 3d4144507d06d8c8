"""The coordinator's store. It moves tensors and optimizers to the servers, and brings them back at the end."""

import functools
import inspect
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol, final

import torch
from torch import nn
from torch.optim import Optimizer

from shoal import plain_data, torch_internals
from shoal.parameter_server import optimizers
from shoal.parameter_server.layout import CHUNK, LAYOUT, Layout, Planner, layout_of
from shoal.parameter_server.optimizers import KEY, StoredState, weights_of
from shoal.parameter_server.servers import Servers
from shoal.parameter_server.shards import Operation
from shoal.parameter_server.store import Copy, Store, Update, copies, written
from shoal.parameter_server.tables import WHOLE_LIMIT, StoredRows, Table, hollow
from shoal.parameter_server.tensors import make_plain, stored_class
from shoal.runtime.memory import is_ordinary
from shoal.runtime.mirror.reach import Reach
from shoal.runtime.mirror.writes import try_to_mark
from shoal.training.inventory import Inventory, objects
from shoal.values.variables import Variable

_EMBEDDINGS = nn.Embedding, nn.EmbeddingBag


class Activity(Protocol):
    """What the store needs to know of the functions that have been scheduled."""

    def quiet_since(self) -> object:
        """None while any is unfinished. Otherwise a value that changes whenever the servers' contents may have."""

    def drain(self) -> None:
        """Waits until all have ended."""


@final
class Home(Store):
    """A read gives what the servers have now. A write in place first waits for the functions scheduled before it."""

    writes_tables = True

    def __init__(self, strategy: Any, servers: Servers, planner: Planner, activity: Activity) -> None:
        super().__init__(servers)
        self._strategy, self._planner, self.activity = weakref.ref(strategy), planner, activity
        self._copies: dict[str, Copy] = {}
        self._optimizers: dict[str, weakref.ref[Optimizer]] = {}
        self._dropped: list[Layout] = []
        self._keys, self._sparse_layers = itertools.count(), weakref.WeakSet[Any]()

    # As a store

    def refresh(self, copy: Copy) -> None:
        quiet_since = self.activity.quiet_since()
        updates = [update for edited in written([copy]) if (update := edited.take_write())]
        if quiet_since is None or copy.current_at != quiet_since:
            self._exchange(updates, [copy])
            copy.current_at = quiet_since

    def prepare_to_write(self) -> None:
        self.activity.drain()

    def change(self, update: Update) -> None:
        self._exchange([update], [])

    def step(self, update: Update) -> None:
        if not update[1]:
            raise RuntimeError(
                "optimizer.step() found no gradients on the coordinator. Those of a step stay on its worker, so call "
                "optimizer.step() in the same function as backward()."
            )
        self.activity.drain()
        self.send_edits()
        self.change(update)
        for copy in list(self._copies.values()):
            copy.current_at = None

    def forget(self, copy: Copy | None) -> None:
        if copy is not None:
            del self._copies[copy.layout.shards[0].key]
            self._dropped.append(copy.layout)

    # Before each call

    def send_edits(self) -> None:
        """Tells the servers what the script has written, loaded or dropped."""
        if edited := written(list(self._copies.values())):
            self.activity.drain()
            self._exchange([update for copy in edited if (update := copy.take_write())], [])
        gone = []
        for key, reference in list(self._optimizers.items()):
            if (optimizer := reference()) is None:
                gone.append(key)
            elif not isinstance(optimizer.state, StoredState):
                self.adopt_optimizer(optimizer)
        if (gone or self._dropped) and self.activity.quiet_since() is not None:  # A queued call may still use them.
            self._drop(gone)

    def adopt(self, reach: Reach, inventory: Inventory) -> bool:
        """Moves to the servers all that a call reaches and that is not there yet. Returns whether there was any."""
        modules, names = objects(inventory.modules), {id(node.get()): node.name for node in reach.tensors()}
        new_optimizers = [optimizer for optimizer in objects(inventory.optimizers) if KEY not in vars(optimizer)]
        self._sparse_layers.update(module for module in modules if isinstance(module, _EMBEDDINGS) and module.sparse)
        buffers = [buffer for module in modules for buffer in persistent_buffers(module).values()]
        tensors = {id(tensor): tensor for tensor in (*objects(inventory.weights + inventory.on_read), *buffers)}
        new = [tensor for tensor in tensors.values() if not self._has(tensor, names[id(tensor)])]
        placing: dict[int, dict[str, Any]] = {}
        for optimizer in objects(inventory.optimizers):
            placing |= self._constraints(optimizer)
        for tensor in sorted(new, key=lambda tensor: -tensor.nbytes):
            self._adopt_tensor(tensor, names[id(tensor)], placing.get(id(tensor), {}))
        for optimizer in new_optimizers:
            self.adopt_optimizer(optimizer)
        return bool(new or new_optimizers)

    def addresses(self) -> set[int]:
        """Where the memory of each dense copy begins."""
        dense = (tensor for copy in list(self._copies.values()) if type(tensor := copy.get()) is not Table)
        return {torch_internals.storage_address(tensor) for tensor in dense if tensor is not None}

    @contextmanager
    def building_tables(self) -> Iterator[None]:
        """A block in which a large sparse embedding is made on the servers, a few rows at a time."""
        with ExitStack() as stack:
            for cls in _EMBEDDINGS:
                stack.callback(setattr, cls, "__init__", cls.__init__)
                cls.__init__ = self._building(cls.__init__)  # type: ignore[method-assign]
            yield

    def bring_back(self) -> None:
        """Makes every tensor and optimizer plain again, apart from tables that are too large and their state."""
        for optimizer in [optimizer for reference in self._optimizers.values() if (optimizer := reference())]:
            if all(type(weight) is not Table or weight.nbytes <= WHOLE_LIMIT for weight in weights_of(optimizer)):
                self._check_out(weakref.ref(optimizer))
                optimizers.hand_back(optimizer)
        for copy in list(self._copies.values()):
            with torch_internals.no_torch_function():
                if type(tensor := copy.get()) is Table:
                    if tensor.nbytes > WHOLE_LIMIT:
                        continue
                    tensor.data = tensor.rows().read(0, len(tensor))
                else:
                    self.refresh(copy)
                make_plain(tensor)

    def _has(self, tensor: torch.Tensor, name: str) -> bool:
        if isinstance(tensor, Variable):
            tensor.join(self._strategy())
        copy = copies.get(id(tensor))
        if LAYOUT in vars(tensor) and (copy is None or copy.store is not self):
            raise ValueError(f"`{name}` is on the servers of another strategy. Close that one first.")
        return copy is not None or (type(tensor) is Table and LAYOUT not in vars(tensor)) or not is_ordinary(tensor)

    def _constraints(self, optimizer: Optimizer) -> dict[int, dict[str, Any]]:
        """How the optimizer needs its parameters to be placed, by their ids."""
        name = type(optimizer).__name__
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ValueError(f"{name} searches along a line, which other workers would move. Use another optimizer.")
        if optimizers.is_elementwise(optimizer):
            return {}
        placed = [layout_of(weight) for weight in weights_of(optimizer) if id(weight) in copies]
        if cut := next((layout for layout in placed if len(layout.shards) > 1), None):
            raise ValueError(
                f"{name} works on whole tensors, and `{cut.name}` has been cut into {len(cut.shards)} shards. Give it "
                "another optimizer, or a variable_partitioner that leaves it whole."
            )
        if optimizers.stock_class(optimizer) is not None:
            return {id(weight): {"whole": True} for weight in weights_of(optimizer)}
        server, *others = {layout.shards[0].server for layout in placed} or {self._planner.emptiest()}
        if others:
            raise ValueError(
                f"{name} is not PyTorch's, so it may relate its parameters to each other, and they are on several "
                "servers. Create it before the model's first step, which then puts them on one."
            )
        return {id(weight): {"whole": True, "server": server} for weight in weights_of(optimizer)}

    def _adopt_tensor(self, tensor: Any, name: str, placing: dict[str, Any]) -> None:
        is_table = any(layer.weight is tensor for layer in self._sparse_layers)
        cls, values = Table if is_table else stored_class(name, tensor), tensor.data.cpu()
        layout = self._planner.place(name, tensor, **placing)
        if is_table:
            StoredRows(self.servers, layout).replace(values)
            values = hollow(values.shape, values.dtype)
        else:
            parts = zip(layout.shards, layout.split(values), strict=True)
            self.change(("", [(shard.server, ("assign", shard.key, part)) for shard, part in parts]))
        tensor.data = values if try_to_mark(values) else values.clone()
        tensor.__class__, vars(tensor)[LAYOUT] = cls, layout
        copy = self._copies[layout.shards[0].key] = Copy(tensor, self)
        copy.last_write_wins = True

    def adopt_optimizer(self, optimizer: Optimizer) -> None:
        """Moves an optimizer's state to the servers, with any of its parameters that are not there yet."""
        if KEY in vars(optimizer):
            self.activity.drain()
        with torch_internals.no_torch_function():
            placing = self._constraints(optimizer)
            for index, weight in enumerate(weights_of(optimizer)):
                if not self._has(weight, name := f"parameter {index} of {type(optimizer).__name__}"):
                    self._adopt_tensor(weight, name, placing.get(id(weight), {}))
            key = vars(optimizer).get(KEY) or f"o{next(self._keys)} the state of {type(optimizer).__name__}"
            optimizers.upload(self.servers, optimizer, key)
        optimizers.take_over(optimizer, key)
        reference = self._optimizers[key] = weakref.ref(optimizer)
        optimizer.state = StoredState(functools.partial(self._check_out, reference))  # type: ignore[assignment]

    def _check_out(self, reference: weakref.ref[Optimizer]) -> Any:
        optimizer: Any = reference()
        if type(optimizer.state) is StoredState:
            if any(type(weight) is Table and weight.nbytes > WHOLE_LIMIT for weight in weights_of(optimizer)):
                raise RuntimeError(
                    f"The state of {type(optimizer).__name__} is as large as its table, and stays on the parameter "
                    "servers. Save it with shoal.Checkpoint, or call strategy.state_dict(optimizer) for a whole copy."
                )
            self.activity.drain()
            optimizer.state = defaultdict(dict, plain_data.whole(optimizers.download(self.servers, optimizer)))
        return optimizer.state

    def _drop(self, optimizer_keys: list[str]) -> None:
        requests = defaultdict[int, list[Operation]](list)
        for key in optimizer_keys:
            del self._optimizers[key]
            for server in range(len(self.servers.job.addresses)):
                requests[server].append(("drop", key))
        while self._dropped:
            self._planner.free(layout := self._dropped.pop())
            for shard in layout.shards:
                requests[shard.server].append(("drop", shard.key))
        with self.servers.lock:
            self.servers.ask(requests)

    def _building(self, build: Callable[..., None]) -> Callable[..., None]:
        signature = inspect.signature(build)

        @functools.wraps(build)
        def build_on_servers(*args: Any, **kwargs: Any) -> None:
            call = signature.bind(*args, **kwargs)
            given = call.arguments
            layer, size = given["self"], given["num_embeddings"] * given["embedding_dim"] * torch.float32.itemsize
            is_streamed = given.get("sparse") and given.get("_weight") is None and size > CHUNK
            build(**given | {"device": "meta"} if is_streamed else given)
            if layer.sparse:
                self._sparse_layers.add(layer)
            if not is_streamed:
                return
            table = nn.Parameter(hollow(layer.weight.shape, layer.weight.dtype), layer.weight.requires_grad)
            layer.weight = table
            with torch_internals.no_torch_function():
                self._adopt_tensor(table, f"Embedding{tuple(table.shape)}.weight", {})
            layer.reset_parameters()

        return build_on_servers


def persistent_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """The module's own buffers that are part of its state. The others are caches, and each worker has its own."""
    skipped = getattr(module, torch_internals.UNSAVED_BUFFERS)
    return {name: buffer for name, buffer in module.named_buffers(recurse=False) if name not in skipped}
