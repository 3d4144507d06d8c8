"""`shoal launch`, with scripts that do not import torch. tests/test_launchers.py trains under it."""

import json
import re
import signal
import subprocess
import sys
import textwrap
from functools import partial

import psutil
import pytest
from schedulers import survivors
from typer.testing import CliRunner

from shoal.cli.main import app

PRELUDE = """
import json, os, signal, subprocess, sys, threading
config = json.loads(os.environ["TF_CONFIG"])
name = "{type} {index}".format(**config["task"])
restarts = int(os.environ["SHOAL_RESTART_COUNT"])
forever = threading.Event().wait

def send(message):  # Each message has a named pipe, so its sender and its receiver wait for each other.
    open(message, "w").close()

def receive(message):
    with open(message) as pipe:
        pipe.read()
"""


@pytest.fixture
def start(tmp_path):
    started = []

    def start(options, script, *arguments, messages=()):
        (tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(script))
        for message in messages:
            subprocess.run(["mkfifo", tmp_path / message], check=True)
        command = [sys.executable, "-m", "shoal", "launch", *options.split(), "script.py", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "errors": "backslashreplace"}
        heed_interrupts = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A background job ignores them.
        started.append(subprocess.Popen(command, cwd=tmp_path, preexec_fn=heed_interrupts, **pipes))
        return started[-1]

    yield start
    for launcher in started:
        with launcher:
            launcher.kill()


def finish(launcher):
    out, errors = launcher.communicate()
    return launcher.returncode, out.splitlines(), errors.splitlines()


def read_lines(launcher, count):
    return [launcher.stdout.readline().strip() for _ in range(count)]


def test_each_task_gets_its_role_one_key_and_the_arguments_as_they_are(start):
    arguments = ["--workers", "a b", "$(echo)", "--help"]
    script = "print(json.dumps([config, os.environ['SHOAL_KEY'], sys.argv[1:]]))"
    status, out, errors = finish(start("--chief --workers 2 --ps 1 --evaluator", script, *arguments))
    assert (status, errors) == (0, [])
    seen = {match[1]: json.loads(match[2]) for match in map(re.compile(r"\[(.*?)\] (.*)").match, out)}
    assert sorted(seen) == ["chief 0", "evaluator 0", "ps 0", "worker 0", "worker 1"]
    config, key, _ = seen["chief 0"]
    assert len({address for job in config["cluster"].values() for address in job}) == 5
    assert len(key) >= 32
    for name, facts in seen.items():
        job, index = name.split()
        assert facts == [{"cluster": config["cluster"], "task": {"type": job, "index": int(index)}}, key, arguments]


def test_tasks_order_a_set_alike(start, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    first, second = finish(start("--workers 2", "print(*set('abcdefghijklmnop'))"))[1]
    assert first.split()[2:] == second.split()[2:]


def test_lines_stay_whole_and_nothing_is_lost(start):
    script = r"""
        for _ in range(200):
            os.write(1, name.encode() * 500)
            os.write(1, b"\r\n")
        os.write(2, b"10%\r20%\r\xff [bold]no newline")
    """
    _, out, errors = finish(start("--workers 2", script))
    assert sorted(out) == [f"[{name}] {name * 500}" for name in ("worker 0", "worker 1") for _ in range(200)]
    assert [line[11:] for line in errors if "worker 1" in line] == ["10%", "20%", r"\xff [bold]no newline"]


def test_the_first_real_failure_is_shown_last(start):
    script = """
        from shoal.errors import UnavailableError
        if name == "worker 0":
            held = os.open("gone", os.O_WRONLY)
            raise UnavailableError("worker 1 is lost")
        if name == "worker 1":
            receive("gone")
            raise KeyError("the cause")
        forever()
    """
    status, _, errors = finish(start("--workers 3", script, messages=["gone"]))
    assert status == 1
    assert "[shoal] The first failure: worker 1 exited with status 1. Its last errors:" in errors
    assert errors[-1] == "[worker 1] KeyError: 'the cause'"


@pytest.mark.parametrize(("allowed", "status"), [(1, 137), (2, 0)])
def test_a_restart_starts_every_worker_again(start, allowed, status):
    script = """
        print(restarts)
        if name == "worker 1" and restarts < 2:
            os.kill(os.getpid(), signal.SIGKILL)
    """
    found, out, errors = finish(start(f"--workers 2 --max-restarts {allowed}", script))
    assert found == status
    assert sorted(out) == [f"[worker {index}] {count}" for index in range(2) for count in range(allowed + 1)]
    assert errors[0] == "[shoal] The first failure: worker 1 was killed by SIGKILL."


def test_with_servers_a_lost_worker_restarts_alone_at_its_address(start):
    script = """
        print(config["cluster"]["worker"])
        if name == "worker 0":
            send("back") if restarts else sys.exit(3)
        if name == "chief 0":
            receive("back")
    """
    status, out, _ = finish(start("--chief --workers 1 --ps 1 --max-restarts 1", script, messages=["back"]))
    names, addresses = zip(*(line.split("] ") for line in sorted(out)), strict=True)
    assert (status, names) == (0, ("[chief 0", "[ps 0", "[worker 0", "[worker 0"))
    assert len(set(addresses)) == 1


@pytest.mark.parametrize(("lost", "status"), [("worker 1", 0), ("evaluator 0", 3)])
def test_training_goes_on_without_a_task_that_it_can_spare(start, tmp_path, lost, status):
    script = f"""
        if name == {lost!r}:
            sys.exit(3)
        if name in ("chief 0", "worker 0"):
            receive(name)
    """
    launcher = start("--chief --workers 2 --ps 1 --evaluator", script, messages=["chief 0", "worker 0"])
    assert launcher.stderr.readline() == f"[shoal] {lost} exited with status 3. The job goes on without it.\n"
    for name in ("chief 0", "worker 0"):
        (tmp_path / name).write_text("")
    assert finish(launcher)[0] == status


@pytest.mark.slow
def test_a_coordinator_is_not_left_waiting_when_its_last_worker_is_lost(start):
    assert finish(start("--workers 2 --ps 1", "sys.exit(3) if name == 'worker 1' else forever()"))[0] == 3


def test_a_lost_server_restarts_everything(start):
    script = "print(restarts); sys.exit(name == 'ps 0' and not restarts)"
    status, out, _ = finish(start("--chief --workers 1 --ps 1 --max-restarts 1", script))
    assert (status, len(out)) == (0, 6)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_preemption_is_passed_on_and_its_status_comes_back(start, number):
    script = f"""
        signal.pthread_sigmask(signal.SIG_BLOCK, [{number}])
        print("ready")
        print("saved on", int(signal.sigwait([{number}])))
        sys.exit(143)
    """
    launcher = start("--workers 2 --max-restarts 3", script)
    read_lines(launcher, 2)
    launcher.send_signal(number)
    status, out, _ = finish(launcher)
    assert (status, sorted(out)) == (143, [f"[worker {index}] saved on {number}" for index in range(2)])


def test_servers_outlive_a_preempted_chief(start):
    script = """
        if name == "chief 0":
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            print("ready")
            signal.sigwait([signal.SIGTERM])
            send("save")
            sys.exit(143)
        print("ready")
        receive("save")
        print("served")
    """
    launcher = start("--chief --workers 0 --ps 1", script, messages=["save"])
    read_lines(launcher, 2)
    launcher.terminate()
    assert finish(launcher)[:2] == (143, ["[ps 0] served"])


def test_tasks_that_were_preempted_directly_are_not_restarted(start):
    assert finish(start("--workers 2 --max-restarts 1", "sys.exit(0 if restarts else 143)"))[0] == 143


def test_a_second_interrupt_kills(start):
    launcher = start("--max-restarts 1", "signal.signal(2, lambda *_: print('not yet')); print('ready'); forever()")
    for expected in ("ready", "not yet"):
        assert read_lines(launcher, 1) == [f"[worker 0] {expected}"]
        launcher.send_signal(signal.SIGINT)
    assert finish(launcher)[0] == 137


def test_nothing_outlives_a_killed_launcher(start):
    launcher = start("--workers 2", "child = subprocess.Popen(['sleep', '1000']); print(os.getpid()); forever()")
    psutil.Process(int(read_lines(launcher, 2)[0].split()[-1])).suspend()
    family = psutil.Process(launcher.pid).children(recursive=True)
    assert len(family) >= 4
    launcher.kill()
    assert survivors(family) == []


def test_a_tasks_children_end_with_it(start):
    status, [line], _ = finish(start("", "print(subprocess.Popen(['sleep', '1000']).pid)"))
    children = [process for process in psutil.process_iter() if process.pid == int(line.split()[-1])]
    assert (status, survivors(children)) == (0, [])


@pytest.mark.slow
def test_tasks_that_will_not_stop_are_killed(start):
    script = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if name == "worker 0":
            receive("worker 1"), receive("worker 2"), sys.exit(5)
        send(name)
        os.kill(os.getpid(), signal.SIGSTOP) if name == "worker 1" else forever()
    """
    assert finish(start("--workers 3", script, messages=["worker 1", "worker 2"]))[0] == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "'absent.py' does not exist"),
        (["--workers", "0", __file__], "nothing would train"),
        (["--workers", "1000000", __file__], "limit of 100,000"),
        (["--gpus-per-task", "1", __file__], "only with --ray"),
        (["--ray", "local", __file__], "names no running cluster"),
    ],
)
def test_bad_options(arguments, message):
    result = CliRunner().invoke(app, ["launch", *arguments])
    assert result.exit_code == 2
    assert message in result.output
