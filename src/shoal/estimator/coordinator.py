"""Running a function on every task of a cluster, each with its strategy."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, final

from shoal.choices import Choice
from shoal.cluster.spec import ClusterSpec
from shoal.cluster.task import Task
from shoal.estimator import standalone
from shoal.estimator.config import RunConfig, StrategyChoice
from shoal.estimator.pacing import is_asynchronous
from shoal.strategies.base import Strategy
from shoal.strategies.default import default_strategy
from shoal.strategies.factory import get_distribution_strategy


class CoordinatorMode(Choice):
    """Which processes run the user's program."""

    INDEPENDENT_WORKER = "independent_worker"
    """Every task does."""
    STANDALONE_CLIENT = "standalone_client"
    """One client does, and drives tasks that run `shoal serve`."""


@final
@dataclass(frozen=True)
class WorkerContext:
    """A task's role, while it works for the coordinator or an Estimator."""

    strategy: Strategy
    cluster_spec: ClusterSpec
    task_type: str | None
    task_id: int
    is_chief: bool
    num_workers: int

    def wait_for_other_workers(self) -> None:
        """Returns once every task that runs the same function has called this."""
        self.strategy._tasks.exchange("wait_for_other_workers()", None)


_context: ContextVar[WorkerContext | None] = ContextVar("worker context", default=None)


def get_current_worker_context() -> WorkerContext | None:
    """That of the calling `worker_fn`, `eval_fn`, `model_fn` or hook. None anywhere else."""
    return _context.get()


def should_run_distribute_coordinator(config: RunConfig) -> bool:
    """Whether the configuration has a cluster, in either mode."""
    return bool(config._task.cluster)


def run_distribute_coordinator(
    worker_fn: Callable[[Strategy], Any],
    strategy: StrategyChoice = None,
    eval_fn: Callable[[Strategy], Any] | None = None,
    eval_strategy: StrategyChoice = None,
    mode: CoordinatorMode | str | None = None,
    cluster_spec: ClusterSpec | Mapping[str, Any] | None = None,
) -> Any:
    """Calls `worker_fn(strategy)` on each task that drives the training, and `eval_fn(eval_strategy)` on an evaluator.

    The strategies are chosen as in `RunConfig`. With parameter servers only the chief drives, and the others serve.

    Args:
        mode: By default `STANDALONE_CLIENT` if there is a `cluster_spec`, and otherwise `INDEPENDENT_WORKER`.
        cluster_spec: For a standalone client. An independent worker reads its cluster from the environment.

    Returns:
        This task's result, or on a standalone client the chief's.
    """
    if mode is not None and (CoordinatorMode.parse(mode, "mode") is CoordinatorMode.STANDALONE_CLIENT) != bool(
        cluster_spec
    ):
        raise ValueError(
            f"mode is '{mode}' and cluster_spec is {cluster_spec!r}. A standalone client needs a cluster_spec, and an "
            "independent worker takes its cluster from TF_CONFIG or its launcher."
        )
    config = RunConfig(train_distribute=strategy, eval_distribute=eval_strategy, remote_cluster=cluster_spec)
    if cluster_spec is not None:
        program = partial(run_distribute_coordinator, worker_fn, strategy, eval_fn, eval_strategy)
        results = standalone.drive(config.cluster_spec, program)
        return results[config._task.trainers[0]]
    is_evaluator, strategies = config.task_type == "evaluator", Strategies(config)
    if (fn := eval_fn if is_evaluator else worker_fn) is None:
        return None
    with (
        strategies,
        strategies.working(strategies.for_evaluation() if is_evaluator else strategies.for_training()) as own,
    ):
        return fn(own)


@final
class Strategies:
    """A task's strategies. Those that it builds are kept, since closing one may end the other tasks."""

    def __init__(self, config: RunConfig) -> None:
        self._config, self._task = config, config._task
        self._built: dict[Any, Strategy] = {}

    def for_training(self) -> Strategy:
        """On a task that only serves, this does not return: the process exits when the job ends."""
        task = self._task
        if task.type == "evaluator":
            raise ValueError("This task is an evaluator, and does not train. Call train_and_evaluate on every task.")
        suitable = (
            "parameter_server" if task.num_ps else "multi_worker_mirrored" if task.num_workers > 1 else "one_device"
        )
        strategy = self._get(self._config.train_distribute or suitable)
        with self.working(strategy):
            _check_trains_on(task, strategy, suitable)
        return strategy

    def for_evaluation(self) -> Strategy:
        config, task = self._config, self._task
        if config.eval_distribute is not None:
            strategy = self._get(config.eval_distribute)
        elif task.cluster.num_tasks("ps"):
            return default_strategy()  # Tables are mapped from the checkpoint, which only the CPU can do.
        else:
            strategy = self._get("one_device") if task.type == "evaluator" else self.for_training()
        return default_strategy() if is_asynchronous(strategy) else strategy

    @contextmanager
    def working(self, strategy: Strategy) -> Iterator[Strategy]:
        """A block with a worker context. An error that leaves it closes the strategies, which tells the other tasks."""
        config = self._config
        role = config.cluster_spec, config.task_type, config.task_id, config.is_chief, config.num_worker_replicas
        token = _context.set(WorkerContext(strategy, *role))
        try:
            yield strategy
        except BaseException:
            self.__exit__(*sys.exc_info())
            raise
        finally:
            _context.reset(token)

    def __enter__(self) -> None:
        return None

    def __exit__(self, *exception: Any) -> None:
        with ExitStack() as stack:
            while self._built:
                stack.callback(self._built.popitem()[1].__exit__, *exception)

    def _get(self, choice: StrategyChoice) -> Strategy:
        if isinstance(choice, Strategy):
            return choice
        if choice not in self._built:
            built = choice() if callable(choice) else get_distribution_strategy(str(choice)) or default_strategy()
            if not isinstance(built, Strategy):
                raise TypeError(f"{choice!r} was to build a strategy, and returned {built!r}.")
            self._built[choice] = built
        return self._built[choice]


def _check_trains_on(task: Task, strategy: Strategy, suitable: str) -> None:
    if task.cluster and not is_asynchronous(strategy) and (task.num_ps or strategy._tasks.size != task.num_workers):
        raise ValueError(
            f"{strategy!r} does not span the cluster {task.cluster.as_dict()}, so tasks would train apart and write "
            f"over each other. Use {suitable!r}, or leave the training strategy out."
        )
