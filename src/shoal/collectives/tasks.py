"""What the clients of a job do together, outside steps."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, final


class Tasks(Protocol):
    """This client's view of all of them. The first is the chief."""

    rank: int
    size: int

    def exchange(self, call: str, value: Any, like: Any = None) -> list[Any]:
        """Every client's plain data. Each makes the same calls in the same order, and `call` says in words which.

        Raises:
            MismatchError: Another client is doing something else.
            UnavailableError: Another client is lost.
        """

    def fail(self) -> None:
        """Stands in for an exchange that this client cannot make, so that the others' raises `Aborted`."""

    def check(self, waited: float = 0.0) -> None:
        """Raises `UnavailableError` if a task is lost, or if a wait of so many seconds is too long."""

    def report_loss(self, loss: str) -> None:
        """Tells the others that this task cannot go on."""

    def report_failure(self, call: int) -> None:
        """Asks the others to stop their step."""

    def listen(self, on_news: Callable[[int, bool], None]) -> None:
        """Another thread is to call this with the latest call that has failed, and whether a task is lost."""


@final
class OneTask:
    """The only client. See `Tasks`."""

    rank, size = 0, 1

    def exchange(self, call: str, value: Any, like: Any = None) -> list[Any]:
        return [value]

    def _nobody_to_tell(self, *args: Any, **kwargs: Any) -> None:
        return None

    fail = check = report_loss = report_failure = listen = _nobody_to_tell


class Team(NamedTuple):
    """The replicas of a strategy, as one client sees them."""

    size: int
    own: range
    """The ids of this client's."""
    tasks: Tasks
