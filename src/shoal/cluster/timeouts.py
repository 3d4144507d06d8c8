"""How long tasks wait for each other."""

import math
import os
from contextlib import suppress


def heartbeat_timeout() -> float:
    """The seconds after which a frozen or cut-off process counts as lost."""
    return _seconds("SHOAL_HEARTBEAT_TIMEOUT", 30)


def startup_timeout() -> float:
    """The seconds for which a task waits for the others to start."""
    return _seconds("SHOAL_STARTUP_TIMEOUT", 600)


def _seconds(variable: str, default: int) -> float:
    text = os.environ.get(variable, "").strip() or str(default)
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ValueError(f"{variable}={text!r} is not a positive number of seconds. Write {default}, for example.")
