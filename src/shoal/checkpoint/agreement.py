"""Steps that succeed on every task or fail on every task."""

from collections.abc import Callable
from typing import Any

from shoal.collectives.tasks import Tasks
from shoal.errors import MismatchError, UnavailableError

_KINDS = {kind.__name__: kind for kind in (FileNotFoundError, OSError, TypeError, ValueError, RuntimeError)}


def together(tasks: Tasks, call: str, work: Callable[[], Any]) -> list[Any]:
    """Does `work` on every task, and returns their results, which are plain data. If one raises, they all do."""
    try:
        result = work()
    except (MismatchError, UnavailableError):
        raise
    except Exception as error:
        kind = next((name for name, kind in _KINDS.items() if isinstance(error, kind)), "RuntimeError")
        tasks.exchange(call, (None, (kind, str(error))))
        raise
    outcomes = tasks.exchange(call, (result, None))
    for rank, (_, failure) in enumerate(outcomes):
        if failure is not None:
            raise _KINDS[failure[0]](f"{call} has failed on task {rank}: {failure[1]}")
    return [result for result, _ in outcomes]


def on_chief(tasks: Tasks, call: str, work: Callable[[], Any]) -> Any:
    """Does `work` on the chief, and gives every task its result or its error."""
    return together(tasks, call, work if tasks.rank == 0 else lambda: None)[0]
