"""DataLoader workers that live exactly as long as their iterator.

Slurm sends its SIGTERM to every process of a job. A worker that died of it would fail the client before the client
had saved. So workers ignore it, and a pipe does what the client's own SIGTERM would have.
"""

import multiprocessing.util
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any

from torch.utils.data import DataLoader

_watched: weakref.WeakSet[Iterator[Any]] = weakref.WeakSet()


def iterate(source: Iterable[Any]) -> Iterator[Any]:
    """`iter(source)`."""
    if not (isinstance(source, DataLoader) and type(source).__iter__ is DataLoader.__iter__ and source.num_workers):
        return iter(source)
    reader, writer = multiprocessing.Pipe(duplex=False)
    own = source.worker_init_fn
    source.worker_init_fn = partial(_start_worker, reader, own)
    try:
        batches = iter(source)
    except BaseException:
        _stop_workers(reader, writer)
        raise
    finally:
        source.worker_init_fn = own
    if batches not in _watched:  # Persistent workers keep their iterator.
        _watched.add(batches)
        # This also runs at exit, before `multiprocessing` sends SIGTERM and waits for it to work.
        multiprocessing.util.Finalize(batches, _stop_workers, (reader, writer), exitpriority=0)
    return batches


def _stop_workers(reader: Connection, writer: Connection) -> None:
    with reader, writer:
        writer.send_bytes(b"")


def _start_worker(stop: Connection, own: Callable[[int], None] | None, worker_id: int) -> None:
    def end_when_told() -> None:
        wait([stop, multiprocessing.parent_process().sentinel])  # type: ignore[union-attr]
        os._exit(0)

    for warning in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(warning, lambda *_: None)  # SIG_IGN would pass on to the programs that a dataset runs.
    threading.Thread(target=end_when_told, daemon=True).start()
    if own is not None:
        own(worker_id)
