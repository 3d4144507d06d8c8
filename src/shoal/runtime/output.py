"""Shows a helper's prints, logs and warnings in its client, which may be a notebook."""

import io
import logging
import pickle
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

Send = Callable[[bytes], None]

_LOG_FIELDS = ("name", "levelno", "levelname", "pathname", "filename", "module", "lineno", "funcName", "process")
_warned: dict[Any, Any] = {}


class _ForwardedStream(io.TextIOBase):
    """Forwards whole lines, so that those of different replicas do not mix."""

    encoding = "utf-8"

    def __init__(self, name: str, send: Send, original: Any) -> None:
        self._name, self._send, self._original, self._unsent = name, send, original, ""

    def write(self, text: str) -> int:
        self._unsent += text
        if "\n" in text:
            self.flush()
        return len(text)

    def flush(self) -> None:
        if self._unsent:
            text, self._unsent = self._unsent, ""
            self._send(pickle.dumps((self._name, text)))

    def fileno(self) -> int:
        return int(self._original.fileno())


def forward_output(send: Send) -> None:
    """On a helper: passes all that Python prints, logs or warns to `send`."""

    def forward_warning(message: Warning | str, category: type[Warning], file: str, line: int, *_: object) -> None:
        # The client may not know a class that the step defined.
        importable = next(cls for cls in category.__mro__ if _is_importable(cls))
        send(pickle.dumps(("warning", (str(message), importable, file, line))))

    class ForwardedLog(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            fields = {name: getattr(record, name) for name in _LOG_FIELDS}
            send(pickle.dumps(("log", {**fields, "msg": self.format(record)})))

    logging.basicConfig(level=logging.INFO, handlers=[ForwardedLog()], format="%(message)s", force=True)
    sys.stdout = _ForwardedStream("stdout", send, sys.stdout)
    sys.stderr = _ForwardedStream("stderr", send, sys.stderr)
    warnings.showwarning = forward_warning  # type: ignore[assignment]
    warnings.simplefilter("default")  # The client's filters decide what is shown.


class Backlog:
    """On the client: what `forward_output` has sent and has not been shown yet."""

    def __init__(self) -> None:
        self._text: list[tuple[str, str]] = []
        self._warnings: list[tuple[str, type[Warning], str, int]] = []

    def add(self, record: bytes) -> None:
        """Takes one record. A log record is handled at once."""
        name, content = pickle.loads(record)
        if name == "warning":
            self._warnings.append(content)
        elif name == "log":
            if (logger := logging.getLogger(content["name"])).isEnabledFor(content["levelno"]):
                logger.handle(logging.makeLogRecord(content))
        else:
            self._text.append((name, content))

    def show_text(self) -> None:
        """Writes the text, in the middle of a step. What a stream refuses is left for `show` to raise."""
        with suppress(OSError, ValueError):
            while self._text:
                getattr(sys, self._text[0][0]).write(self._text[0][1])
                del self._text[0]

    def show(self) -> None:
        """Writes the text and issues the warnings, which the script's filters may turn into errors."""
        while self._text:
            name, text = self._text.pop(0)
            getattr(sys, name).write(text)
        while self._warnings:
            warnings.warn_explicit(*self._warnings.pop(0), registry=_warned)


def _is_importable(cls: type) -> bool:
    return getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is cls
