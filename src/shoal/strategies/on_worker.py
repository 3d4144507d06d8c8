"""What a `ParameterServerStrategy` stands for inside a scheduled function."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, final

import torch

from shoal.data.datasets import DistributedDataset, InputContext
from shoal.parameter_server.datasets import Inputs
from shoal.strategies.base import Strategy
from shoal.strategies.solo import SoloDriver
from shoal.values.calls import detached
from shoal.values.enums import ReduceOp
from shoal.values.replica import check_arguments


@final
class StrategyOnWorker(Strategy):
    """A scheduled function may be a step itself, or call `run` and `reduce` around one, as in TensorFlow."""

    _stores_variables_once = True

    def __init__(self, loss_reduction: ReduceOp, device: torch.device, inputs: Inputs) -> None:
        super().__init__([device], loss_reduction)
        self._inputs, self._context = inputs, SoloDriver(device).context(self)

    @property
    def is_chief(self) -> bool:
        return False

    def run(self, fn: Callable[..., Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> Any:
        args, kwargs = check_arguments(args, kwargs)
        return detached(fn(*args, **kwargs), copy=False)

    def distribute_datasets_from_function(self, fn: Callable[[InputContext], Iterable[Any]]) -> DistributedDataset:
        return self.distribute_dataset(fn(self._inputs.context))

    def close(self) -> None:
        raise RuntimeError("strategy.close belongs on the coordinator, outside scheduled functions.")

    def _check_is_cross_replica(self, method: str, instead: str | None = None) -> None:
        """With one replica to a step, the two contexts are alike."""
