"""A way to build a strategy for a test, and what it needs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, final

import pytest

if TYPE_CHECKING:
    from shoal.strategies.base import Strategy
    from shoal.testing.clusters import Layout


@final
@dataclass(frozen=True, eq=False)
class Combination:
    """As a parameter of a test or a fixture, it is replaced by its strategy, which is built once and reused.

    Attributes:
        name: For the test's id, and for `--strategies`.
        build: Makes the strategy. With a cluster it is called in each task that runs the test, under `TF_CONFIG`.
        required_gpus: With fewer on this machine, the test is skipped.
        lacks: Says what else is missing here, if anything is, which also skips the test.
        cluster: For each job, its number of tasks or their addresses, or a function that returns that.
        runs_on: The tasks that run the test, such as `["chief 0"]`. By default all do.
        serve: What the other tasks call. Without it they are not started.
        env: Further environment variables for the tasks.
        holds: Names something that one cluster at a time can use. Starting this one ends any other that holds it.
        finish: Called with the strategy after each test, to wait for work that the test has left running.
        mode: With `compile`, `strategy.run` compiles each step.
        timeout: Seconds for which the test may run in a cluster.
        marks: For each test that gets this combination.
    """

    name: str
    build: Callable[[], "Strategy"]
    _: KW_ONLY
    required_gpus: int = 0
    lacks: Callable[[], str | None] | None = None
    cluster: "Layout | Callable[[], Layout] | None" = None
    runs_on: Sequence[str] = ()
    serve: Callable[[], object] | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    holds: str | None = None
    finish: Callable[["Strategy"], object] | None = None
    mode: str = "eager"
    timeout: float = 120.0
    marks: Sequence[pytest.MarkDecorator] = ()

    def __post_init__(self) -> None:
        if not callable(self.build):
            raise TypeError(
                f"The combination {self.name!r} needs a function that builds its strategy, and got a "
                f"{type(self.build).__name__}. Write `lambda: shoal.MirroredStrategy(...)`, for example."
            )

    @property
    def key(self) -> object:
        """Combinations that differ only in mode, timeout or marks have one key, and share their strategy."""
        return self.name, self.build

    def skip_if_unavailable(self) -> None:
        """Skips the test, saying what this machine lacks."""
        if self.required_gpus:
            from shoal.runtime.devices import accelerators

            if (found := len(accelerators())) < self.required_gpus:
                gpus = "a GPU" if self.required_gpus == 1 else f"{self.required_gpus} GPUs"
                pytest.skip(f"{self.name} needs {gpus}, and this machine has {found or 'none'}.")
        if self.lacks is not None and (lacking := self.lacks()):
            pytest.skip(f"{self.name} needs {lacking}.")

    def __repr__(self) -> str:
        return self.name if self.mode == "eager" else f"{self.name}-{self.mode}"


def combinations_of(test: pytest.Item) -> list[Combination]:
    """Those among the parameters of a test and of its fixtures."""
    parameters = test.callspec.params.values() if hasattr(test, "callspec") else ()
    return [parameter for parameter in parameters if isinstance(parameter, Combination)]
