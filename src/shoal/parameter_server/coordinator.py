"""Scheduling functions on whichever worker is free."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, final

from shoal import nest
from shoal.parameter_server.calls import RemoteValue as RemoteValue
from shoal.parameter_server.datasets import PerWorkerDataset
from shoal.parameter_server.driver import Driver
from shoal.runtime.mirror.bindings import ClientOnly
from shoal.values.replica import check_arguments


@final
class ClusterCoordinator(ClientOnly):
    """Runs functions on the workers of a `ParameterServerStrategy`, without waiting for them.

    A function whose worker is lost runs again on another, and each of its updates is applied exactly once.

    An exception in a function cancels those that are queued. It is raised by that function's `fetch`, or else by the
    next `schedule`, `join` or `done`. So is the `UnavailableError` for a lost server.
    """

    _not_in_a_step = "A scheduled function cannot use the coordinator. Schedule functions from the script."

    def __init__(self, strategy: Any) -> None:
        if hasattr(strategy, "_check_is_open"):
            strategy._check_is_open()
        if not isinstance(getattr(strategy, "_driver", None), Driver):
            raise TypeError(f"A ClusterCoordinator needs a ParameterServerStrategy, and got {strategy!r}.")
        self.strategy = strategy
        self._driver: Driver = strategy._driver

    def schedule(
        self, fn: Callable[..., Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> RemoteValue:
        """Queues a call, and waits only if the queue is full.

        The call sees its arguments, globals and learning rates as they are now, and the variables as they are when
        it runs.
        """
        self.strategy._check_is_open()
        if not callable(fn):
            raise TypeError(
                f"schedule needs a function, and got a {type(fn).__name__}. Write schedule(step, args=...)."
            )
        return self._driver.schedule(self.strategy, fn, *check_arguments(args, kwargs))

    def join(self) -> None:
        """Waits until every scheduled function has ended."""
        self._driver.join()

    def done(self) -> bool:
        """Whether every scheduled function has ended."""
        is_done = self._driver.calls.quiet_since() is not None
        self.join() if is_done else self._driver.calls.raise_error()
        return is_done

    def fetch(self, value: Any) -> Any:
        """The nest, with each `RemoteValue` in it replaced by its result."""
        return nest.map_leaves(lambda leaf: leaf.fetch() if type(leaf) is RemoteValue else leaf, value)

    def create_per_worker_dataset(self, dataset_fn: Callable[..., Iterable[Any]] | Iterable[Any]) -> PerWorkerDataset:
        """A dataset that each worker builds for itself. Pass it, or an iterator of it, to scheduled functions.

        Args:
            dataset_fn: Returns an iterable of batches, and may take an `InputContext`, in which each worker is one
                pipeline. It is sent as it is now. An iterable itself is copied to each worker.
        """
        return PerWorkerDataset(self.strategy, dataset_fn)
