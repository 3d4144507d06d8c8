"""Two hosts on one Linux machine: network namespaces joined by a link, which reach nothing else."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import final

LINK = "link0"
_ADDRESSES = {"host0": "10.77.0.1", "host1": "10.77.0.2"}


@final
class Host:
    """Its namespaces last as long as the processes in them, so a killed run leaves nothing to clean up."""

    def __init__(self, name: str, holder: int) -> None:
        self.name, self.address, self.holder = name, _ADDRESSES[name], holder

    def command(self, *command: object) -> list[str]:
        """What runs `command` on this host, in the present directory. It may start with NAME=value."""
        entering = _entering(self.holder, "--net", "--uts", "--mount")
        return [*entering, "env", f"--chdir={os.getcwd()}", *map(str, command)]

    def run(self, *command: object) -> str:
        return subprocess.run(self.command(*command), check=True, stdout=subprocess.PIPE, text=True).stdout

    def bytes_sent(self) -> int:
        """What this host has put on the link so far, headers included."""
        lines = Path(f"/proc/{self.holder}/net/dev").read_text().splitlines()
        return next(int(line.split()[9]) for line in lines if line.split()[0] == f"{LINK}:")


def can_make_hosts() -> bool:
    tools = all(map(shutil.which, ("unshare", "nsenter", "ip", "tc")))
    return tools and subprocess.run([*_unsharing(is_first=True), "true"], capture_output=True).returncode == 0


@contextmanager
def two_hosts(rate: str | None = None) -> Iterator[list[Host]]:
    """`rate` limits each direction of the link, and is written as for tc: `1gbit`."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shoal-hosts")))
        first = Host("host0", _hold(stack, _unsharing(is_first=True)))
        second = Host("host1", _hold(stack, [*_entering(first.holder), *_unsharing(is_first=False)]))
        first.run("ip", "link", "add", LINK, "type", "veth", "peer", "name", LINK, "netns", second.holder)
        for host in (first, second):
            _name(host, folder)
            host.run("ip", "address", "add", f"{host.address}/24", "dev", LINK)
            for device in ("lo", LINK):
                host.run("ip", "link", "set", device, "up")
            if rate is not None:
                host.run(
                    "tc", "qdisc", "add", "dev", LINK, "root", "tbf", "rate", rate, "burst", "256kb", "latency", "50ms"
                )
        yield [first, second]


def _name(host: Host, folder: Path) -> None:
    """Gives the host its name, and a table of its own in which to look up all names."""
    host.run("hostname", host.name)
    table = "".join(f"{address} {name}\n" for name, address in {"localhost": "127.0.0.1", **_ADDRESSES}.items())
    for name, content in {"hosts": table, "nsswitch.conf": "hosts: files\n"}.items():
        (source := folder / f"{host.name}.{name}").write_text(content)
        host.run("mount", "--bind", source, f"/etc/{name}")


def _unsharing(*, is_first: bool) -> list[str]:
    """Anyone but root first needs a user namespace, which both hosts then share."""
    return ["unshare", *["--map-root-user"] * (is_first and os.geteuid() != 0), "--net", "--uts", "--mount"]


def _entering(holder: int, *options: str) -> list[str]:
    return ["nsenter", f"--target={holder}", *["--user", "--preserve-credentials"] * (os.geteuid() != 0), *options]


def _hold(stack: ExitStack, unsharing: Sequence[str]) -> int:
    """Starts a process that keeps new namespaces alive until its input closes."""
    command = [*unsharing, "sh", "-c", "echo; read -r _"]
    holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    if not (holder.stdout and holder.stdout.readline()):
        raise OSError("Network namespaces could not be made. They need root, or user namespaces.")
    return holder.pid
