"""Stands for one of a user's own modules, whose globals a script changes."""

import threading

SCALE = 1.0
SHIFTS = {"by": [0.0]}
LOCK = threading.Lock()


def adjust(x):
    with LOCK:
        return x * SCALE + SHIFTS["by"][0]
