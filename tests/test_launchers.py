"""One script gives plain PyTorch's numbers under every launcher. Also the commands and examples for clusters."""

import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import schedulers
from cluster_script import assert_like_plain_pytorch, command
from schedulers import running, survivors, wait_until
from typer.testing import CliRunner

import shoal
from shoal.cli.bench.hosts import can_make_hosts, two_hosts
from shoal.cli.main import app
from shoal.cluster.ports import free_addresses
from shoal.cluster.spec import ClusterSpec
from shoal.cluster.task import Task
from shoal.cluster.tf_config import write_tf_config

EXAMPLES = Path(__file__).parents[1] / "examples"
SHOAL = [sys.executable, "-m", "shoal"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


def run_together(*commands, status=0):
    """What each command has written."""
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.NamedTemporaryFile()) for _ in commands]
        processes = [
            stack.enter_context(running(each, stdout=file, stderr=file))
            for each, file in zip(commands, files, strict=True)
        ]
        try:
            statuses = [process.wait() for process in processes]
        finally:  # A test that runs out of time shows them too.
            outputs = [Path(file.name).read_text() for file in files]
            print(*outputs, sep="\n-----\n")
    assert statuses == [status] * len(commands)
    return outputs


def run(*words, status=0):
    return run_together(words, status=status)[0]


@pytest.fixture(scope="module")
def hosts():
    if not can_make_hosts():
        pytest.skip("needs network namespaces")
    with two_hosts() as hosts:
        yield hosts


@pytest.fixture(scope="module")
def slurm(hosts):
    if os.geteuid() != 0 or not shutil.which("slurmd"):
        pytest.skip("needs root and Slurm: see .ci/install-full")
    with schedulers.slurm(hosts) as prefix:
        yield prefix


@pytest.fixture(scope="module")
def launch_on_ray(hosts):
    if find_spec("ray") is None:
        pytest.skip("needs Ray: see .ci/install-full")
    with schedulers.ray(hosts[0]) as (address, prefix):
        yield [*prefix, *SHOAL, "launch", "--ray", address]


def test_shoal_launch(tmp_path):
    run(*SHOAL, "launch", "--chief", "--workers", 1, *command(tmp_path))
    assert assert_like_plain_pytorch(tmp_path, 2) == "TFConfigClusterResolver"


@pytest.mark.slow
def test_shoal_launch_names_the_task_that_died_and_restarts(tmp_path):
    output = run(*SHOAL, "launch", "--workers", 3, "--max-restarts", 1, *command(tmp_path, "die once"))
    assert "The first failure: worker 1 was killed by SIGKILL." in output
    assert_like_plain_pytorch(tmp_path, 3)


@pytest.mark.slow
@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_tf_config_written_by_hand(tmp_path, hosts, host):
    name = f"[{host}]" if ":" in host else host
    cluster = f'{{"Master": [" {name}:2222"], "worker": ["{name}:2223 "]}}'
    settings = (
        f'TF_CONFIG={{"cluster": {cluster}, "task": {{"type": "{job}", "index": "0"}}}}' for job in ("master", "Worker")
    )
    run_together(*(hosts[0].command(setting, sys.executable, *command(tmp_path)) for setting in settings))
    assert_like_plain_pytorch(tmp_path, 2)


@pytest.mark.slow
def test_torchrun_with_a_restart(tmp_path, hosts):
    options = "--standalone", "--nproc-per-node=2", "--max-restarts=1"
    run(*hosts[0].command(*TORCHRUN, *options, *command(tmp_path, "die once")))
    assert (tmp_path / "died").exists()
    assert assert_like_plain_pytorch(tmp_path, 2) == "TorchrunClusterResolver"


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["static", "c10d"])
def test_torchrun_on_two_hosts_with_a_restart(tmp_path, hosts, backend):
    options = "--nnodes=2", "--max-restarts=3", f"--rdzv-backend={backend}", "--rdzv-endpoint=host0:29400"
    script = command(tmp_path, "die once")
    run_together(*(host.command(*TORCHRUN, *options, f"--node-rank={i}", *script) for i, host in enumerate(hosts)))
    assert_like_plain_pytorch(tmp_path, 2)


@pytest.mark.slow
def test_the_variables_of_a_pytorchjob(tmp_path, hosts):
    shared = "WORLD_SIZE=2", "MASTER_ADDR=host0", "MASTER_PORT=23456", sys.executable, *command(tmp_path)
    run_together(*(host.command(f"RANK={rank}", *shared) for rank, host in enumerate(hosts)))
    assert assert_like_plain_pytorch(tmp_path, 2) == "TorchrunClusterResolver"


@pytest.mark.slow
def test_two_mpiexec_jobs_at_once_one_through_a_wrapper(tmp_path, hosts):
    if not (mpiexec := Path(sys.executable).with_name("mpiexec")).exists():
        pytest.skip("needs MPICH: see .ci/install-full")
    wrappers = {tmp_path: [], tmp_path / "wrapped": ["sh", "-c", '"$@"; exit $?', "sh"]}
    (tmp_path / "wrapped").mkdir()
    start = hosts[0].command(mpiexec, "-n", 2)
    run_together(*([*start, *wrapper, sys.executable, *command(folder)] for folder, wrapper in wrappers.items()))
    for folder in wrappers:
        assert assert_like_plain_pytorch(folder, 2) == "MPIClusterResolver"


@pytest.mark.slow
@pytest.mark.parametrize(("nodes", "tasks"), [(1, 2), (2, 3)])
def test_srun(tmp_path, slurm, nodes, tasks):
    run(*slurm, "srun", f"--nodes={nodes}", f"--ntasks={tasks}", sys.executable, *command(tmp_path))
    assert assert_like_plain_pytorch(tmp_path, tasks) == "SlurmClusterResolver"


@pytest.mark.slow
def test_a_batch_script_without_srun_waits_for_nobody(tmp_path, slurm):
    options = "--wait", "--ntasks=2", f"--output={tmp_path}/log"
    run(*slurm, "sbatch", *options, "--wrap", f"{sys.executable} -m shoal doctor")
    assert "srun did not start this process" in (tmp_path / "log").read_text()


@pytest.mark.slow
def test_the_slurm_example_saves_and_is_queued_again_when_its_time_is_nearly_up(tmp_path, slurm):
    path = f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}"
    job = EXAMPLES / "slurm.sbatch", EXAMPLES / "train.py", tmp_path / "run", "--steps=1000000"
    (log := tmp_path / "log").touch()
    number = run(*slurm, path, "sbatch", "--parsable", f"--output={log}", *job).split()[-1]
    try:
        wait_until(lambda: "step 50: loss" in log.read_text())
        run(*slurm, "scancel", "--signal=USR1", number)
        wait_until(lambda: "Restarts=1" in run(*slurm, "scontrol", "--oneliner", "show", "job", number))
    finally:
        run(*slurm, "scancel", number)
    assert log.read_text().count("step 50: loss") == log.read_text().count("Saved step") == 1


@pytest.mark.slow
def test_ray_with_a_restart(tmp_path, launch_on_ray):
    output = run(*launch_on_ray, "--workers", 2, "--max-restarts", 1, *command(tmp_path, "die once"))
    assert "The first failure: worker 1 was killed by SIGKILL." in output
    assert_like_plain_pytorch(tmp_path, 2)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_tasks_on_ray_end_with_the_launcher(tmp_path, launch_on_ray, number, status):
    (tmp_path / "wait.py").write_text("import os, signal; print('process', os.getpid()); signal.pause()")
    with running([*launch_on_ray, "--workers", 2, tmp_path / "wait.py"], stdout=subprocess.PIPE) as launcher:
        tasks = [psutil.Process(int(launcher.stdout.readline().split()[-1])) for _ in range(2)]
        launcher.send_signal(number)
        assert launcher.wait() == status
    assert survivors(tasks) == []


@pytest.mark.slow
def test_a_job_that_ray_has_no_room_for(launch_on_ray):
    *prefix, python = launch_on_ray[:-5]
    output = run(
        *prefix, "SHOAL_STARTUP_TIMEOUT=1", python, *launch_on_ray[-5:], "--gpus-per-task=1", __file__, status=1
    )
    assert "Error: Ray had no room" in output


@pytest.mark.slow
def test_the_example_resumes_after_preemption_as_if_undisturbed(tmp_path):
    launch = *SHOAL, "launch", "--workers", 2, EXAMPLES / "train.py"
    with running([*launch, tmp_path / "run", "--steps=1000000"], **PIPES) as launcher:
        assert any("step 50:" in line for line in launcher.stdout)
        launcher.terminate()
        saved = int(re.search(r"Saved step (\d+)", launcher.stdout.read())[1])
        assert launcher.wait() == 143
    steps = f"--steps={saved + 100}"
    resumed, undisturbed = (
        re.findall("step .*loss.*", run(*launch, tmp_path / name, steps)) for name in ("run", "other")
    )
    assert resumed == undisturbed[-2:]


@pytest.mark.slow
def test_the_demo_on_worker_hosts_learns_as_one_process_does():
    demo = *SHOAL, "demo", "--steps", 10, "--num_gpus", 0
    addresses = ", ".join(map(str, free_addresses(2)))
    chief, other = run_together(*([*demo, "--worker_hosts", addresses, "--task_index", index] for index in range(2)))
    alone = run(*demo, "--distribution_strategy", "off")
    together, expected = (float(re.search(r"Held-out loss: (\S+)", output)[1]) for output in (chief, alone))
    assert together == pytest.approx(expected, abs=0.01)
    assert "MultiWorkerMirroredStrategy" in chief
    assert other == ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--task_index 1", "none are given"),
        ("--worker_hosts 127.0.0.1:1,127.0.0.1:2", "Give a number from 0 to 1"),
        ("--worker_hosts 127.0.0.1:1,127.0.0.1:2 --task_index 0 --distribution_strategy mirrored", "would train alone"),
    ],
)
def test_bad_cluster_options_of_the_demo(options, message):
    result = CliRunner(env={"TF_CONFIG": ""}).invoke(app, ["demo", *options.split()])
    assert result.exit_code == 2
    assert message in result.output


@pytest.mark.slow
def test_parameter_servers_under_shoal_launch_outlast_a_lost_worker(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, shoal\n"
        "strategy = shoal.ParameterServerStrategy()\n"
        "def step():\n"
        "    return os.environ['SHOAL_RESTART_COUNT'] != '0' or os._exit(9)\n"
        "print('restarted:', shoal.ClusterCoordinator(strategy).schedule(step).fetch())\n"
    )
    output = run(*SHOAL, "launch", "--chief", "--workers=1", "--ps=1", "--max-restarts=1", tmp_path / "script.py")
    assert "[shoal] worker 0 exited with status 9. Restarting it" in output
    assert "[chief 0] restarted: True" in output


@pytest.mark.slow
def test_shoal_serve_takes_one_job_after_another(monkeypatch):
    monkeypatch.setenv("SHOAL_KEY", secrets.token_hex(32))
    addresses = free_addresses(2)
    resolver = shoal.SimpleClusterResolver({"worker": addresses[:1], "ps": addresses[1:]})
    with ExitStack() as stack:
        worker, server = (stack.enter_context(running([*SHOAL, "serve", "--address", each])) for each in addresses)
        for _ in range(2):
            with shoal.ParameterServerStrategy(resolver) as strategy:
                assert shoal.ClusterCoordinator(strategy).schedule(os.getpid).fetch() == worker.pid
        for task in (worker, server):
            task.terminate()
            assert task.wait() == 0


def test_doctor_meets_tasks_of_any_job():
    output = run(*SHOAL, "launch", "--workers", 1, "--evaluator", "-m", "shoal", "doctor")
    assert re.search(r"\[worker 0\] evaluator 0: +answers from .*torch", output)
    assert re.search(r"\[evaluator 0\] Link: +[\d.]+ Gbit/s, within one host", output)


def doctor(task):
    variables = {"TF_CONFIG": write_tf_config(task), "SHOAL_STARTUP_TIMEOUT": ""}
    return CliRunner(env=variables).invoke(app, ["doctor", "--timeout", "0.2"])


def test_doctor_names_the_tasks_that_are_absent():
    chief, worker, server = free_addresses(3)
    result = doctor(Task(ClusterSpec({"chief": [chief], "worker": [worker], "ps": [server]}), "chief"))
    assert result.exit_code == 1
    assert f"chief 0 at {chief}" in result.output
    assert "chief 0 has waited 0.2 s for worker 0, ps 0." in result.output


def test_doctor_on_a_client_sees_who_listens():
    serving, absent = free_addresses(2)
    with socket.create_server(serving):
        result = doctor(Task(ClusterSpec({"worker": [serving, absent]})))
    assert result.exit_code == 1
    assert f"{serving} answers" in result.output
    assert f"{absent} does not answer" in result.output
