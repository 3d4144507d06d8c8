"""The secret that the tasks of a job share, and the CURVE keys that follow from it."""

import hashlib
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.utils import z85

SHORTEST = 32
ADVICE = "Give every task the same SHOAL_KEY, such as the output of `openssl rand -hex 32`."


class KeyPair(NamedTuple):
    public: bytes
    secret: bytes


def key_pairs() -> tuple[KeyPair, KeyPair]:
    """The pair of every server, and the pair of every client. Each side accepts only the other's."""
    secret = os.environ.get("SHOAL_KEY", "").strip()
    source = "SHOAL_KEY" if secret else f"The key in {key_file()}"
    secret = secret or _read_or_create(key_file())
    if len(secret) < SHORTEST:  # Whoever records one handshake can try guesses for as long as they like.
        raise ValueError(f"{source} has {len(secret)} characters, and needs at least {SHORTEST}. {ADVICE}")
    return _derive(secret, b"shoal server"), _derive(secret, b"shoal client")


def key_file() -> Path:
    """Where the user's own key is kept."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "shoal", "key")


def _derive(secret: str, role: bytes) -> KeyPair:
    key = z85.encode(hashlib.blake2b(os.fsencode(secret), digest_size=32, person=role).digest())
    return KeyPair(zmq.curve_public(key), key)


def _read_or_create(path: Path) -> str:
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
                print(secrets.token_hex(32), file=draft, flush=True)
                os.link(draft.name, path)  # Tasks that start together all read the first one's key, whole.
        with path.open() as file:
            found, secret = os.fstat(file.fileno()), file.read().strip()
    except OSError as error:
        raise PermissionError(f"SHOAL_KEY is not set, and {path} cannot be used: {error.strerror}. {ADVICE}") from None
    if found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(
            f"Other users can reach {path}, and whoever has the key can run code as you. "
            "Delete the file, so that a new one is made with mode 0600, or set SHOAL_KEY."
        )
    return secret
