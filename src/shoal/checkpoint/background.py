"""Writes that go on while training does. A failed one is logged at once, and is raised or fails the process."""

import concurrent.futures.thread  # noqa: F401  # Its exit hook must be registered before the one below.
import ctypes
import logging
import os
import threading
from collections.abc import Callable

log = logging.getLogger("shoal")

# Both are by directory, so that any Checkpoint on it sees what another has begun.
_writers: dict[str, threading.Event] = {}
_failures: dict[str, BaseException] = {}


def start(directory: str, step: int, write: Callable[[], None]) -> None:
    """Calls `write` in a thread. The last one for this directory must have ended."""

    def run() -> None:
        try:
            write()
        except Exception as error:
            error.add_note(f"Step {step} was not saved in {directory}. Earlier checkpoints are intact.")
            log.error("Step %d could not be saved in %s: %s", step, directory, error)
            _failures[directory] = error
        finally:
            has_ended.set()

    has_ended = threading.Event()  # Ctrl-C during `Thread.join` can leave a running thread marked as ended.
    threading.Thread(target=run, name="shoal checkpoint writer", daemon=False).start()
    _writers[directory] = has_ended


def wait(directory: str) -> None:
    """Returns when nothing is being written there."""
    if (has_ended := _writers.get(directory)) is not None:
        has_ended.wait()
        _writers.pop(directory, None)


def take_failure(directory: str) -> BaseException | None:
    """Waits, and returns the error that nobody has been given yet."""
    wait(directory)
    return _failures.pop(directory, None)


def _finish() -> None:
    for directory in list(_writers):
        wait(directory)
    if _failures:
        log.error("Exiting with status 1, because the last checkpoint in %s was not saved.", " and ".join(_failures))
        # Python's exit hooks cannot set the status, and os._exit would skip the others. C's hooks run after them all.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def _forget() -> None:
    _writers.clear()
    _failures.clear()


# `atexit` is too late: by then thread pools take no more work, and fsspec's object stores need them.
threading._register_atexit(_finish)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_forget)
