"""Copy-on-write views of shared memory.

A *draft* reads the shared pages, and sees what other processes write there, until this process writes to a page:
then that page becomes its own. So a draft behaves like a private copy, and takes no memory while it is only read.
"""

import mmap
import os
import resource
from functools import cache
from pathlib import Path

import numpy as np
import torch

from shoal.runtime.shared_memory import create_anonymous_memory

# From the kernel's description of /proc/<pid>/pagemap: the top byte of a page's entry.
_PRESENT, _SWAPPED, _OF_A_FILE = 0x80, 0x40, 0x20
_IS_OWN_PAGE = bytes(bool(byte & (_PRESENT | _SWAPPED)) and not byte & _OF_A_FILE for byte in range(256))


class Draft:
    """The whole pages at `offset` in a private mapping, of which `stored` is the shared view."""

    def __init__(self, mapping: mmap.mmap, offset: int, stored: torch.Tensor) -> None:
        self.stored = stored
        self.address = np.frombuffer(mapping, np.uint8).ctypes.data + offset
        self._mapping, self._offset = mapping, offset
        self._pages = -(-stored.nbytes // mmap.PAGESIZE)
        self._faults_when_clean = -1

    def new_storage(self) -> torch.UntypedStorage:
        """A storage on the draft."""
        view = torch.frombuffer(self._mapping, dtype=torch.uint8, count=self.stored.nbytes, offset=self._offset)
        return view.untyped_storage()

    def is_written(self) -> bool:
        """Whether this process has written to it, by any means at all. Where the system cannot tell, it may have."""
        if not can_see_writes():
            return True
        faults = _count_faults()
        if faults != self._faults_when_clean:  # A first write to a page is a fault, and a steady step has none.
            if _has_own_pages(self.address, self._pages):
                return True
            self._faults_when_clean = faults
        return False

    def discard(self) -> None:
        """Drops what this process has written."""
        self._mapping.madvise(mmap.MADV_DONTNEED, self._offset, self._pages * mmap.PAGESIZE)


@cache
def can_see_writes() -> bool:
    """Tries it out, since sandboxes imitate only part of Linux."""
    with open(create_anonymous_memory(mmap.PAGESIZE), "r+b") as file:
        shared, private = (mmap.mmap(file.fileno(), 0, flags) for flags in (mmap.MAP_SHARED, mmap.MAP_PRIVATE))
    address = np.frombuffer(private, np.uint8).ctypes.data
    try:
        shared[0] = private[0] + 1
        is_clean = private[0] == 1 and not _has_own_pages(address, 1)
        faults, private[0] = _count_faults(), 2
        return is_clean and _count_faults() > faults and _has_own_pages(address, 1)
    except OSError:
        return False


def private_file_mappings() -> list[range]:
    """The addresses at which this process has mapped files copy-on-write, where Linux tells."""
    maps = Path("/proc/self/maps")
    rows = map(bytes.split, maps.read_bytes().splitlines() if maps.exists() else ())
    spans = (row[0].split(b"-") for row in rows if row[1].endswith(b"p") and row[4] != b"0")
    return [range(int(start, 16), int(stop, 16)) for start, stop in spans]


def _count_faults() -> int:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt


@cache
def _page_map(process_id: int) -> int:
    """A forked child must open its own."""
    return os.open("/proc/self/pagemap", os.O_RDONLY)


def _has_own_pages(address: int, pages: int) -> bool:
    entries = os.pread(_page_map(os.getpid()), 8 * pages, 8 * (address // mmap.PAGESIZE))
    return len(entries) != 8 * pages or 1 in entries[7::8].translate(_IS_OWN_PAGE)
