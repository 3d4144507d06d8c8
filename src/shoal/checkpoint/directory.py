"""The folders of a checkpoint directory, on any storage that fsspec knows.

Object stores have no atomic rename, so one marker does everything: a folder is a checkpoint exactly while it has
files and no `incomplete`. The marker is the first file to come and the last to go.

A reader leaves a lease and then looks for the marker. Clean-up leaves the marker and then looks for leases. At
least one of them sees the other.
"""

import os
import posixpath
import re
import secrets
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple, final

import fsspec
from fsspec.implementations.local import LocalFileSystem

from shoal.checkpoint import manifest
from shoal.checkpoint.manifest import Damage, Fingerprint

LEASE_SECONDS = 600
"""How long a reader that has died still protects a checkpoint. A living one renews its lease."""

_INCOMPLETE = "incomplete"
_FOLDER = re.compile(r"(\d{6,})-step-(\d+)")
_LEASE = re.compile(r"read-until-(\d+)-\w+")


class Folder(NamedTuple):
    """One save. Serial numbers order them, since a job that has gone back saves a lower step later."""

    serial: int
    step: int

    @property
    def name(self) -> str:
        """What the folder is called."""
        return f"{self.serial:06}-step-{self.step}"


@final
class Directory:
    """This process's view of the storage. One process at a time writes to it, and any number read."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        if not isinstance(location, str | os.PathLike):
            raise TypeError(f"directory={location!r} is not a path. Pass one, or a URL such as 's3://bucket/run'.")
        if not (text := os.fspath(location)).strip():
            raise ValueError("The checkpoint directory is empty text. Pass a path, or a URL such as 's3://bucket/run'.")
        self._fs, self._root = fsspec.url_to_fs(text)
        self.is_local = isinstance(self._fs, LocalFileSystem)
        self.url: str = self._root if self.is_local else self._fs.unstrip_protocol(self._root)
        self._kept: set[Folder] = set()
        """What the last clean-up kept, so that the next need not list each of them again."""
        if match := _FOLDER.fullmatch(posixpath.basename(self._root)):
            raise ValueError(
                f"{self.url} is one checkpoint, and Checkpoint takes the directory that holds them all. "
                f"Pass {posixpath.dirname(self.url)!r}, and call restore({match[2]})."
            )

    def url_of(self, folder: Folder) -> str:
        """The folder's path or URL, for people."""
        return posixpath.join(self.url, folder.name)

    def checkpoints(self) -> list[Folder]:
        """The folders that were committed, oldest first. Some may be damaged."""
        folders = self._folders()
        while True:
            committed = list(filter(self._is_committed, folders))
            listed, folders = folders, self._folders()
            if committed or listed == folders:  # Otherwise they have all been replaced in the meantime.
                return committed

    def begin(self, step: int) -> Folder:
        """Makes the folder for a new checkpoint."""
        folder = Folder(max((folder.serial for folder in self._folders()), default=0) + 1, step)
        self._fs.makedirs(self._path(folder), exist_ok=True)
        self._fs.pipe_file(self._path(folder, _INCOMPLETE), b"")
        return folder

    def write(self, folder: Folder, name: str, pieces: Iterable[bytes | memoryview]) -> Fingerprint:
        """Writes one file through to the storage."""

        def written() -> Iterator[bytes | memoryview]:
            for piece in pieces:
                file.write(piece)
                yield piece

        self._sync(self._path(folder))  # After a power cut, the file must not be there without the marker.
        with self._fs.open(self._path(folder, name), "wb") as file:
            fingerprint = manifest.fingerprint(written())
        self._sync(self._path(folder, name))
        return fingerprint

    def commit(self, folder: Folder) -> None:
        """Makes the folder a checkpoint."""
        self._sync(self._path(folder))
        self._fs.rm_file(self._path(folder, _INCOMPLETE))
        self._sync(self._path(folder), self._root, posixpath.dirname(self._root))

    def remove(self, folder: Folder) -> None:
        """Deletes a folder, unless it is being read."""
        if _has_reader(self._names(self._path(folder))):
            return
        marker = self._path(folder, _INCOMPLETE)
        self._fs.pipe_file(marker, b"")
        self._sync(self._path(folder))
        if _has_reader(names := self._names(self._path(folder))):
            return
        for name in sorted(names, key=_INCOMPLETE.__eq__):
            with suppress(FileNotFoundError):
                self._fs.rm_file(self._path(folder, name))
        with suppress(OSError):  # Object stores have no folders, and NFS keeps a file that is still open.
            self._fs.rmdir(self._path(folder))

    def clean_up(self, newest: Folder, keep: int | None, damaged: set[Folder], *, spares_later_steps: bool) -> None:
        """Deletes what comes before the last `keep` steps, and what interrupted saves have left."""
        older = [folder for folder in self._folders() if folder < newest]
        committed = {folder for folder in older if folder in self._kept or self._is_committed(folder)}
        spared = {folder for folder in committed if spares_later_steps and folder.step > newest.step}
        last_of_step = {folder.step: folder for folder in [*sorted(committed - damaged - spared), newest]}
        kept = sorted(last_of_step.values())[-keep if keep else 0 :]
        self._kept = set(kept)
        for folder in older:
            is_evidence = folder in damaged and (folder > kept[0] or len(kept) != keep)
            if not (folder in self._kept or folder in spared or is_evidence):
                self.remove(folder)

    @contextmanager
    def lease(self, folder: Folder) -> Iterator[bool]:
        """Keeps clean-up away from a folder during the block, and says whether it is still a checkpoint."""
        leases: list[str] = []
        is_over = threading.Event()

        def extend() -> None:
            leases.append(self._path(folder, f"read-until-{int(time.time()) + LEASE_SECONDS}-{secrets.token_hex(4)}"))
            with suppress(OSError):  # Storage that is read-only or full can still be read.
                self._fs.pipe_file(leases[-1], b"")

        def renew() -> None:
            while not is_over.wait(LEASE_SECONDS / 4):
                extend()

        extend()
        renewer = threading.Thread(target=renew, name="shoal checkpoint lease", daemon=True)
        renewer.start()
        try:
            yield self._is_committed(folder)
        finally:
            is_over.set()
            renewer.join()
            for path in leases:
                with suppress(OSError):
                    self._fs.rm_file(path)

    def open(self, folder: Folder, name: str) -> IO[bytes]:
        """One of a checkpoint's files."""
        try:
            file: IO[bytes] = self._fs.open(self._path(folder, name), "rb")
        except FileNotFoundError:
            raise Damage(f"{name} is missing") from None
        return file

    def _path(self, folder: Folder, *name: str) -> str:
        return posixpath.join(self._root, folder.name, *name)

    def _folders(self) -> list[Folder]:
        matches = list(filter(None, map(_FOLDER.fullmatch, self._names(self._root))))
        if not matches and self._fs.isfile(self._root):
            raise NotADirectoryError(f"{self.url} is a file. Give Checkpoint a directory.")
        return sorted(Folder(int(match[1]), int(match[2])) for match in matches)

    def _is_committed(self, folder: Folder) -> bool:
        names = self._names(self._path(folder))
        return _INCOMPLETE not in names and any(name.endswith((manifest.FILE, ".safetensors")) for name in names)

    def _names(self, path: str) -> list[str]:
        self._fs.invalidate_cache()  # Other processes change the directory.
        try:
            return [posixpath.basename(found.rstrip("/")) for found in self._fs.ls(path, detail=False)]
        except FileNotFoundError:
            return []

    def _sync(self, *paths: str) -> None:
        for path in paths if self.is_local else ():
            with suppress(PermissionError):  # A directory that is not ours to read has not been changed by us.
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)


def _has_reader(names: list[str]) -> bool:
    return any(int(match[1]) > time.time() for match in map(_LEASE.fullmatch, names) if match)
