"""What a checkpoint holds, apart from its tensors."""

import json
from collections.abc import Iterable
from typing import Any, TypedDict
from urllib.parse import quote

import xxhash

FILE = "manifest.json"
VERSION = 1

RANDOM, GRADIENTS, TASKS = "@random", "@gradients", "@tasks"
"""The entries that Shoal adds to the user's."""


class Damage(Exception):
    """A checkpoint is not as it was written. Storage that merely fails to answer raises `OSError` instead."""


class Fingerprint(TypedDict):
    """What a file must have."""

    size: int
    xxh3_64: str


class Outline(TypedDict):
    """What an object must have in common with the one that was saved."""

    kind: str
    shapes: dict[str, list[int] | None]


class Entry(TypedDict):
    """One saved object."""

    outline: Outline
    state: Any
    strides: dict[str, list[int]]
    on_accelerator: list[str]
    file: Fingerprint | None


class Manifest(TypedDict):
    """One checkpoint."""

    step: int
    tasks: int
    objects: dict[str, Entry]


def file_of(name: str) -> str:
    """The file that holds an object's tensors. No name leads out of the checkpoint's folder."""
    return f"{quote(name, safe='@')}.safetensors"


def fingerprint(pieces: Iterable[bytes | memoryview]) -> Fingerprint:
    """That of a file with these contents."""
    size, checksum = 0, xxhash.xxh3_64()
    for piece in pieces:
        checksum.update(piece)
        size += len(piece)
    return {"size": size, "xxh3_64": checksum.hexdigest()}


def dumps(manifest: Manifest) -> bytes:
    """The contents of `FILE`."""
    document = {"format": "shoal-checkpoint", "version": VERSION, **manifest}
    return json.dumps({**document, "checksum": _checksum(document)}).encode() + b"\n"


def loads(text: bytes, where: str) -> Manifest:
    """The inverse of `dumps`. The checksum comes first in every version, so damage never passes for a newer format."""
    try:
        document = json.loads(text)
        is_intact = isinstance(document, dict) and document.pop("checksum", None) == _checksum(document)
    except (ValueError, RecursionError):
        raise Damage(f"{FILE} is not JSON") from None
    if not is_intact:
        raise Damage(f"{FILE} does not match its checksum")
    if document["version"] > VERSION:
        raise ValueError(
            f"{where} has version {document['version']} of the checkpoint format, and this release of Shoal reads "
            f"versions up to {VERSION}. Upgrade Shoal."
        )
    return {"step": document["step"], "tasks": document["tasks"], "objects": document["objects"]}


def _checksum(document: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(document, sort_keys=True, separators=(",", ":")).encode())
