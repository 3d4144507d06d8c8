"""The errors that Shoal adds to Python's and PyTorch's own."""


class UnavailableError(RuntimeError):
    """A task or replica is lost: it died, or it has been frozen for too long."""


class MismatchError(RuntimeError):
    """Replicas disagree about something on which they have to agree."""
