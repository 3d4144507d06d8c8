"""The `state_dict` of stored objects in its stock form, with `Rows` for what no process may hold whole."""

import copy
from typing import Any, final

import torch
from torch import nn
from torch.optim import Optimizer

from shoal import nest, plain_data
from shoal.errors import UnavailableError
from shoal.parameter_server import optimizers
from shoal.parameter_server.home import Home
from shoal.parameter_server.store import copies
from shoal.parameter_server.tables import Table
from shoal.plain_data import Rows


@final
class _Lost(Rows):
    """What a lost server had. A checkpoint may look at the state that it is about to replace, and may not save it."""

    def __init__(self, error: UnavailableError) -> None:
        self.shape, self.dtype, self._error = torch.Size([1]), torch.float32, error

    def read(self, start: int, stop: int) -> torch.Tensor:
        raise self._error


def state_of(home: Home, obj: Any) -> Any:
    """See `Strategy._state_of`. It is the state after every function that has been scheduled."""
    home.activity.drain()
    try:
        if _has_stored_weights(obj):
            return _state_of_optimizer(home, obj)
        return nest.map_leaves(lambda leaf: leaf.rows() if type(leaf) is Table else leaf, obj.state_dict())
    except UnavailableError as error:
        return dict.fromkeys(obj.state_dict(keep_vars=True) if isinstance(obj, nn.Module) else ["state"], _Lost(error))


def load_state(home: Home, obj: Any, state: Any) -> None:
    """See `Strategy._load_state`. It waits for a lost server to come back."""
    home.activity.drain()
    if _has_stored_weights(obj):
        shapes = {weight.shape for weight in optimizers.weights_of(obj) if type(weight) is Table}
        obj.load_state_dict(nest.map_leaves(lambda leaf: _whole_unless(leaf, shapes), state))
        home.adopt_optimizer(obj)
        return
    if isinstance(obj, nn.Module):
        state = copy.copy(state)
        for name, own in obj.state_dict(keep_vars=True).items():
            if type(own) is Table and isinstance(given := state.get(name), Rows) and given.shape == own.shape:
                own.rows().replace(given)
                state[name] = own
    obj.load_state_dict(plain_data.whole(state))


def _has_stored_weights(obj: Any) -> bool:
    return isinstance(obj, Optimizer) and any(id(weight) in copies for weight in optimizers.weights_of(obj))


def _state_of_optimizer(home: Home, optimizer: Any) -> Any:
    if type(optimizer.state) is not optimizers.StoredState:
        home.adopt_optimizer(optimizer)
    stored = optimizer.state
    try:
        optimizer.state = optimizers.download(home.servers, optimizer)
        return optimizer.state_dict()
    finally:
        optimizer.state = stored


def _whole_unless(leaf: Any, shapes: set[torch.Size]) -> Any:
    return leaf if isinstance(leaf, Rows) and leaf.shape in shapes else plain_data.whole(leaf)
