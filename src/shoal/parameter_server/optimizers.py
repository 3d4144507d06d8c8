"""Optimizers whose state and arithmetic are on the servers. Their options stay here, and go with each update."""

from collections import defaultdict
from collections.abc import Callable, Iterator, MutableMapping
from types import MethodType
from typing import Any, final

import cloudpickle
import torch
from torch.optim import Optimizer

from shoal import nest, torch_internals
from shoal.parameter_server.layout import coalesced, has_rows, layout_of
from shoal.parameter_server.servers import Servers
from shoal.parameter_server.shards import Operation
from shoal.parameter_server.store import copies
from shoal.parameter_server.tables import StoredRows
from shoal.plain_data import Rows
from shoal.remote.server import search_path
from shoal.runtime.mirror.bindings import ClientOnly
from shoal.training.split_update import ELEMENTWISE

KEY = "_shoal_key"

State = dict[torch.Tensor, dict[str, Any]]

_NOT_SENT = frozenset({"state", "param_groups", "step", KEY})


def weights_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def stock_class(optimizer: Optimizer) -> type | None:
    """PyTorch's class whose `step` the optimizer has."""
    owner = next(cls for cls in type(optimizer).__mro__ if "step" in vars(cls) and _defines_step(cls))
    return owner if owner.__module__.startswith("torch.optim.") else None


def _defines_step(cls: Any) -> bool:
    # PyTorch gives each class that is instantiated its own wrapper of the step that it inherits.
    return bool(cls.step.__qualname__ == f"{cls.__qualname__}.step")


def is_elementwise(optimizer: Optimizer) -> bool:
    """Whether it gives the same numbers on a tensor's shards as on the tensor."""
    return stock_class(optimizer) in {*ELEMENTWISE, torch.optim.SparseAdam}


@final
class StoredState(ClientOnly, MutableMapping[Any, Any]):
    """Stands for `optimizer.state`. Using it brings the state to the coordinator, until the next call takes it back."""

    _not_in_a_step = "An optimizer's state is on the parameter servers. Read it on the coordinator."

    def __init__(self, check_out: Callable[[], State]) -> None:
        self._check_out = check_out

    def __getitem__(self, key: Any) -> Any:
        return self._check_out()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._check_out()[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._check_out()[key]

    def __contains__(self, key: Any) -> bool:
        return key in self._check_out()

    def __iter__(self) -> Iterator[Any]:
        return iter(self._check_out())

    def __len__(self) -> int:
        return len(self._check_out())

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self._check_out().items())

    def get(self, key: Any, default: Any = None) -> Any:
        return self._check_out().get(key, default)


def take_over(optimizer: Optimizer, key: str) -> None:
    """Makes `optimizer.step` send the gradients to the servers, here and on each worker."""
    vars(optimizer).update({KEY: key, "step": MethodType(step, optimizer)}, **torch_internals.STEPS_ELSEWHERE)


def hand_back(optimizer: Optimizer) -> None:
    """Undoes `take_over`."""
    del vars(optimizer)[KEY], vars(optimizer)["step"]


@Optimizer.profile_hook_step
def step(optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
    """Has each server run the optimizer on its shards."""
    with torch.enable_grad():
        loss = None if closure is None else closure()
    with torch_internals.no_subclass_function():
        (_send_gradients if not torch.compiler.is_compiling() else torch_internals.eagerly(_send_gradients))(optimizer)
    return loss


setattr(step, torch_internals.STEP_IS_TRACKED, True)


def _send_gradients(optimizer: Optimizer) -> None:
    key, store = vars(optimizer)[KEY], None
    groups = defaultdict[int, list[Any]](list)
    for group in optimizer.param_groups:
        gradients = defaultdict[int, dict[str, Any]](dict)
        for weight in group["params"]:
            if (copy := copies.get(id(weight))) is not None:
                store = copy.store
            if weight.grad is not None:
                if copy is None:
                    raise RuntimeError(
                        "The optimizer has a parameter that is not on the servers. Add it outside steps."
                    )
                for shard, part in zip(copy.layout.shards, copy.layout.split(weight.grad.detach()), strict=True):
                    gradients[shard.server][shard.key] = _parts_of(part) if part.is_sparse else part.contiguous()
        options = {name: value for name, value in group.items() if name not in ("params", "param_names")}
        for server, own in gradients.items():
            groups[server].append((options, own))
    if store is not None:
        store.step((key, [(server, ("step", key, own)) for server, own in groups.items()]))


def _parts_of(gradient: torch.Tensor) -> tuple[Any, ...]:
    gradient = gradient if gradient.is_coalesced() else coalesced(gradient)
    return gradient.indices(), gradient.values(), tuple(gradient.shape)


def upload(servers: Servers, optimizer: Optimizer, key: str) -> None:
    """Gives each server the optimizer, and its shards' part of the state. Tensors may be given as `Rows`."""
    by_rows = []
    states: dict[int, dict[str, Any]] = {server: {} for server in range(len(servers.job.addresses))}
    for weight in weights_of(optimizer):
        layout, own = layout_of(weight), dict(optimizer.state.get(weight, {}))
        for name in [name for name, value in own.items() if has_rows(value, weight)]:
            dtype = weight.dtype if isinstance(own[name], Rows) else own[name].dtype  # As `load_state_dict` casts.
            by_rows.append((StoredRows(servers, layout, (key, name), dtype), own.pop(name)))
        for position, shard in enumerate(layout.shards):
            states[shard.server][shard.key] = {
                name: layout.split(value)[position] if getattr(value, "is_sparse", False) else value
                for name, value in own.items()
            }
    attributes = {name: value for name, value in vars(optimizer).items() if name not in _NOT_SENT}
    attributes |= {name: {} for name in attributes if name.startswith("_optimizer_") and name.endswith("_hooks")}
    pickled = cloudpickle.dumps((type(optimizer), attributes))
    requests: dict[int, list[Operation]] = {
        server: [("add_optimizer", key, search_path(), pickled, states[server])] for server in states
    }
    with servers.lock:
        servers.ask(requests, waits_for_return=True)
    for rows, value in by_rows:
        rows.replace(value)


def download(servers: Servers, optimizer: Optimizer) -> State:
    """The state in its stock form, with `Rows` for each tensor of its parameter's shape."""
    key, state = vars(optimizer)[KEY], State()
    with servers.lock:
        results = servers.ask({server: [("state", key)] for server in range(len(servers.job.addresses))})
        results = nest.map_leaves(lambda leaf: leaf.clone() if torch.is_tensor(leaf) else leaf, results)
    for weight in weights_of(optimizer):
        if id(weight) in copies:
            layout = layout_of(weight)
            parts = [results[shard.server][0].get(shard.key, {}) for shard in layout.shards]
            for name, value in parts[0].items():
                if isinstance(value, torch.dtype):
                    value = StoredRows(servers, layout, (key, name), value)
                elif getattr(value, "is_sparse", False):
                    value = torch.cat([part[name] for part in parts])
                state.setdefault(weight, {})[name] = value
    return state
