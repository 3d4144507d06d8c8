"""What the clients of a job do together, outside steps."""

from typing import Any, Protocol, final


class Tasks(Protocol):
    """This client's view of all of them. The first is the chief."""

    rank: int
    size: int

    def exchange(self, call: str, value: Any) -> list[Any]:
        """Every client's plain data. Each makes the same calls in the same order, and `call` says in words which.

        Raises:
            MismatchError: Another client is doing something else.
            UnavailableError: Another client is lost.
        """


@final
class OneTask:
    """The only client."""

    rank, size = 0, 1

    def exchange(self, call: str, value: Any) -> list[Any]:
        """See `Tasks.exchange`."""
        return [value]
