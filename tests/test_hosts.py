"""Training between two hosts, which are network namespaces joined by a link."""

import json
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from cluster_script import assert_like_plain_pytorch, command
from schedulers import running

from shoal.cli.bench.hosts import LINK, can_make_hosts, two_hosts

pytestmark = pytest.mark.slow
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


@pytest.fixture
def hosts():
    if not can_make_hosts():
        pytest.skip("needs network namespaces")
    with two_hosts("1gbit") as hosts:
        yield hosts


def by_tf_config(hosts):
    cluster = {"worker": [f"{host.name}:{2222 + index}" for index, host in enumerate(hosts)]}
    documents = ({"cluster": cluster, "task": {"type": "worker", "index": index}} for index in range(len(hosts)))
    return [[f"TF_CONFIG={json.dumps(document)}"] for document in documents]


def by_rank(hosts):
    shared = f"WORLD_SIZE={len(hosts)}", f"MASTER_ADDR={hosts[0].name}", "MASTER_PORT=2222"
    return [[f"RANK={rank}", *shared] for rank in range(len(hosts))]


@contextmanager
def tasks_on(hosts, *arguments, described=by_tf_config, variables=()):
    """A task on each of `hosts`, in which a host may stand several times."""
    with ExitStack() as stack:
        yield [
            stack.enter_context(running(host.command(*variables, *settings, sys.executable, *arguments), **PIPES))
            for host, settings in zip(hosts, described(hosts), strict=True)
        ]


def wait_for_line(task, text):
    seen = []
    assert any(seen.append(line) or text in line for line in task.stdout), "".join(seen)


def finish(tasks, status=0):
    for task in tasks:
        print(file=task.stdin, flush=True)
    outputs = [task.communicate()[0] for task in tasks]
    assert [task.returncode for task in tasks] == [status] * len(tasks), "\n".join(outputs)
    return outputs


def edit_names(host, old, new):
    table = Path(f"/proc/{host.holder}/root/etc/hosts")
    table.write_text(table.read_text().replace(old, new))


def test_tasks_train_and_listen_only_on_their_own_address(hosts, tmp_path):
    with tasks_on([hosts[0], hosts[1], hosts[0]], *command(tmp_path, "pause")) as tasks:
        for task in tasks:
            wait_for_line(task, "halfway")
        for host in hosts:
            sockets = host.run("ss", "--no-header", "--listening", "--numeric", "--tcp", "--udp").splitlines()
            assert {line.split()[4].rpartition(":")[0] for line in sockets} == {host.address}
        finish(tasks)
    assert_like_plain_pytorch(tmp_path, 3)


def test_a_partition_is_an_error_on_both_sides(hosts, tmp_path):
    with tasks_on(hosts, *command(tmp_path, "pause"), variables=["SHOAL_HEARTBEAT_TIMEOUT=5"]) as tasks:
        for task in tasks:
            wait_for_line(task, "halfway")
        hosts[1].run("ip", "link", "set", LINK, "down")
        first, second = finish(tasks, status=1)
    assert "UnavailableError: worker 1" in first
    assert "UnavailableError: worker 0" in second


@pytest.mark.parametrize("described", [by_tf_config, by_rank])
def test_each_host_knows_its_own_name_as_loopback(hosts, tmp_path, described):
    for host in hosts:
        edit_names(host, host.address, "127.0.1.1")
    with tasks_on(hosts, *command(tmp_path), described=described, variables=["SHOAL_STARTUP_TIMEOUT=60"]) as tasks:
        finish(tasks)
    assert_like_plain_pytorch(tmp_path, 2)


def test_a_name_that_does_not_resolve_yet_is_waited_for(hosts, tmp_path):
    for host in hosts:
        edit_names(host, "host0", "pending")
    with tasks_on(hosts, *command(tmp_path)) as tasks:
        for host, task in zip(hosts, tasks, strict=True):
            wait_for_line(task, "is waiting for")
            edit_names(host, "pending", "host0")
        finish(tasks)
    assert_like_plain_pytorch(tmp_path, 2)


def test_doctor_measures_no_more_than_the_link_can_carry(hosts):
    with tasks_on(hosts, "-m", "shoal", "doctor") as tasks:
        output, _ = finish(tasks)
    assert "answers from host1" in output
    assert 0 < float(re.search(r"([\d.]+) Gbit/s each way, between 2 hosts", output)[1]) < 1.1


@pytest.mark.usefixtures("hosts")
def test_two_replicas_on_each_host_send_less_than_ddp(tmp_path):
    options = "--suite=link_2x2", "--workload=tiny", "--rounds=1", "--seconds=0", f"--json={tmp_path}/out.json"
    subprocess.run([sys.executable, "-m", "shoal", "bench", *options], check=True)
    _, traffic = json.loads((tmp_path / "out.json").read_text())["tables"]
    assert 0.5 < traffic["ratios"]["shoal multi-worker / tuned DDP"]["tiny"] <= 0.7
