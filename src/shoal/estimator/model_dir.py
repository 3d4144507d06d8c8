"""The files beside the checkpoints. Trainers and evaluators learn of each other through these alone."""

import json
import os
import posixpath
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, final

import fsspec

from shoal.checkpoint.directory import Directory
from shoal.cluster.timeouts import heartbeat_timeout


@final
class ModelDir:
    """A directory on any storage that fsspec knows."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        directory = Directory(location)
        self.url, self.is_local = directory.url, directory.is_local
        self._fs, self._root = fsspec.url_to_fs(self.url)

    def pause(self) -> None:
        """Waits for as long as it is fair to between two looks at the storage."""
        time.sleep(0.05 if self.is_local else 2)

    @contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        """A file that appears whole, or not at all."""
        path = posixpath.join(self._root, name)
        draft = f"{path}.{secrets.token_hex(4)}.draft"
        self._fs.makedirs(posixpath.dirname(path), exist_ok=True)
        try:
            with self._fs.open(draft, "wb") as file:
                yield file
                if self.is_local:
                    file.flush()
                    os.fsync(file.fileno())
            self._fs.mv(draft, path)
        except BaseException:
            self.remove(draft)
            raise

    def write(self, name: str, content: Any) -> None:
        with self.writing(name) as file:
            file.write(json.dumps(content).encode() + b"\n")

    def read(self, name: str) -> Any:
        """What `write` was given, or None."""
        self._fs.invalidate_cache()
        with suppress(FileNotFoundError):
            return json.loads(self._fs.cat_file(posixpath.join(self._root, name)))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(posixpath.join(self._root, name))

    def steps(self, folder: str, suffix: str) -> list[int]:
        """The steps for which the folder has a file that `file_of` names, in order."""
        self._fs.invalidate_cache()
        with suppress(FileNotFoundError):
            names = map(posixpath.basename, self._fs.ls(posixpath.join(self._root, folder), detail=False))
            numbers = (name.removeprefix("step-").removesuffix(suffix) for name in names if name.endswith(suffix))
            return sorted(int(number) for number in numbers if number.isdecimal())
        return []


def file_of(folder: str, step: int, suffix: str) -> str:
    return f"{folder}/step-{step:09}{suffix}"


@final
class Heartbeat:
    """A file that keeps changing for as long as its task is in the block."""

    def __init__(self, model_dir: ModelDir, name: str) -> None:
        self._model_dir, self._name, self._news = model_dir, name, dict[str, Any]()
        self._lock, self._is_over = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, name="shoal heartbeat", daemon=True)

    def tell(self, **news: Any) -> None:
        """Puts this in the file, now and from now on."""
        with self._lock:
            self._news |= news
            self._model_dir.write(self._name, {**self._news, "beat": secrets.token_hex(8)})

    def __enter__(self) -> "Heartbeat":
        self.tell()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self._thread.join()

    def _keep_beating(self) -> None:
        while not self._is_over.wait(heartbeat_timeout() / 6):
            with suppress(OSError):  # Storage that fails for longer shows as silence.
                self.tell()


@final
class Listener:
    """Follows another task's `Heartbeat`. It compares contents and not times, since machines' clocks differ."""

    def __init__(self, model_dir: ModelDir, name: str) -> None:
        self._model_dir, self._name = model_dir, name
        self.news: dict[str, Any] | None = model_dir.read(name)
        self.has_heard = False
        """Until then, the news may be left over from an earlier job."""
        self._heard_at = time.monotonic()

    def silence(self) -> float:
        """Looks again, and returns the seconds since the last change."""
        if (news := self._model_dir.read(self._name)) != self.news:
            self.news, self.has_heard, self._heard_at = news, True, time.monotonic()
        return time.monotonic() - self._heard_at
