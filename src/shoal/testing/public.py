"""What `shoal.testing` offers."""

from shoal.testing.outcomes import Outcome
from shoal.testing.points import point
from shoal.testing.runner import MultiProcessRunner

__all__ = ["MultiProcessRunner", "Outcome", "point"]
