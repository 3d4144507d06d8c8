"""Reading the variables in which platforms describe a cluster."""

import os

from shoal.cluster.spec import Address, reading, whole_number

MAX_BYTES = 4_000_000


def text(variable: str) -> str:
    """A variable's value, which is empty if it is unset."""
    value = os.environ.get(variable, "")
    if (size := len(os.fsencode(value))) > MAX_BYTES:
        raise ValueError(f"{variable} holds {size:,} bytes, which is more than the limit of 4 MB.")
    return value.removeprefix("\N{BYTE ORDER MARK}").strip()


def required(variable: str) -> str:
    if not (value := text(variable)):
        raise ValueError(f"{variable} is not set, and the cluster cannot be described without it.")
    return value


def number(variable: str) -> int:
    value = required(variable)
    with reading(variable):
        return whole_number(value)


def master_address(default_host: str | None = None, default_port: int | None = None) -> Address:
    """The meeting point that MASTER_ADDR and MASTER_PORT give."""
    host = text("MASTER_ADDR") or default_host or required("MASTER_ADDR")
    port = text("MASTER_PORT") or default_port or required("MASTER_PORT")
    with reading("MASTER_ADDR and MASTER_PORT"):
        return Address.parse(f"{host}:{port}")
