"""Real Slurm and Ray clusters, on hosts of the test's own making. `.ci/install-full` installs the programs."""

import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

SLURM_CONFIGURATION = """
ClusterName=test
SlurmctldHost=host0
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
MpiDefault=none
MailProg=/bin/true
NodeName=host[0-1] CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""


@contextmanager
def running(command, **options):
    """A process, which is killed at the end with all that it has started."""
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                parent = psutil.Process(process.pid)
                for member in [parent, *parent.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()


def survivors(processes):
    """An orphan that has died is left as a zombie where nothing reaps it."""
    deadline = time.monotonic() + 60
    while processes and time.monotonic() < deadline:
        processes = [process for process in psutil.wait_procs(processes, timeout=0.05)[1] if is_alive(process)]
    return processes


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, daemons=()):
    """Daemons and batch jobs do not say when they are ready."""
    while not condition():
        assert all(daemon.poll() is None for daemon in daemons), "A daemon has failed."
        time.sleep(0.1)


@contextmanager
def slurm(hosts):
    """A node on each host. Gives what to put before `srun` or `sbatch`."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        Path(folder, "slurm.conf").write_text(SLURM_CONFIGURATION.format(folder=folder))
        Path(folder, "munge.key").write_bytes(secrets.token_bytes(64))
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        munge = hosts[0].command("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        daemons = [stack.enter_context(running(munge))]
        wait_until(Path(folder, "munge.socket").exists, daemons)
        setting = f"SLURM_CONF={folder}/slurm.conf"
        commands = [hosts[0].command(setting, "slurmctld", "-D")]
        commands += [host.command(setting, "slurmd", "-D", "-N", host.name) for host in hosts]
        daemons += [stack.enter_context(running(command)) for command in commands]
        idle = hosts[0].command(setting, "sinfo", "--noheader", "--format=%T %D")
        wait_until(lambda: subprocess.run(idle, capture_output=True).stdout == b"idle 2\n", daemons)
        yield hosts[0].command(setting)


@contextmanager
def ray(host):
    """One node on the host's loopback. Gives its address, and what to put before a client."""
    with tempfile.TemporaryDirectory() as folder:
        # Without this file Ray asks metadata servers which cloud it is in, even with usage statistics off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        prefix = host.command(
            f"HOME={folder}",
            f"RAY_TMPDIR={folder}",
            "RAY_AUTH_MODE=token",
            f"RAY_AUTH_TOKEN={secrets.token_hex(32)}",
            "RAY_USAGE_STATS_ENABLED=0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0",  # On any platform, this keeps Ray on loopback.
            "PYTHONUNBUFFERED=1",
        )
        start = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", "--disable-usage-stats"]
        options = ["--include-dashboard=false", "--num-cpus=3", "--object-store-memory=100000000", "--port=6379"]
        with running([*prefix, *start, *options], stdout=subprocess.PIPE, text=True) as head:
            assert any("--block" in line for line in head.stdout), "Ray has failed to start."
            yield "127.0.0.1:6379", prefix
