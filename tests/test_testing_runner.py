"""`MultiProcessRunner`, with tasks that pass, fail, crash, hang and are killed."""

import atexit
import os
import random
import select
import signal
import subprocess
import sys
import threading
import traceback
from unittest import SkipTest

import numpy as np
import psutil
import pytest
import torch

from shoal.cluster.tf_config import read_tf_config
from shoal.testing import MultiProcessRunner, point

TWO = {"worker": 2}


def me():
    return read_tf_config(os.environ["TF_CONFIG"])


def hang():
    threading.Event().wait()


def test_every_role_learns_its_place_and_returns_a_result(tmp_path, monkeypatch):
    def report(greeting, *, mark):
        atexit.register((tmp_path / me().name).touch)
        print(greeting, os.environ["INHERITED"], os.environ["GIVEN"], mark)
        return me().cluster, torch.rand(()).item(), np.random.rand(), random.random()

    monkeypatch.setenv("INHERITED", "old")
    functions = {"chief": report, "worker": report, "evaluator": report, "ps": lambda *_, mark: "served"}
    cluster = {"chief": 1, "worker": 1, "ps": 1, "evaluator": 1}
    with MultiProcessRunner(functions, cluster, args=("hello",), kwargs={"mark": "!"}, env={"GIVEN": 1}) as runner:
        results = runner.join()
        assert runner.output("worker:0") == "hello old 1 !\n"
    assert results.pop("ps 0") == "served"
    assert list(results) == ["chief 0", "worker 0", "evaluator 0"]
    assert {path.name for path in tmp_path.iterdir()} == set(results)
    assert {cluster for cluster, *_ in results.values()} == {runner.cluster}
    assert len({draw for _, *draws in results.values() for draw in draws}) == 9


def test_failure_of_one_task_is_raised_while_another_hangs():
    def work():
        print("this is", me().name)
        point("ready")
        if me().index == 1:
            raise KeyError("lost")
        hang()

    with MultiProcessRunner(work, TWO) as runner:
        runner.wait_for("ready")
        processes = [psutil.Process(runner.pid(task)) for task in runner.tasks]
        with pytest.raises(KeyError, match=r"(?s)worker 0 was still running.*is worker 0.*worker 1 raised") as caught:
            runner.join()
    assert traceback.extract_tb(caught.tb)[-1].line == 'raise KeyError("lost")'
    assert not any(process.is_running() for process in processes)


def raise_unpicklable():
    raise ValueError("holds", threading.Lock())


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (os.abort, ChildProcessError, r"(?s)worker 0 was killed by SIGABRT.*most recent call first"),
        (lambda: os._exit(3), ChildProcessError, "worker 0 exited with status 3"),
        (lambda: signal.raise_signal(signal.SIGINT), ChildProcessError, "worker 0 raised KeyboardInterrupt"),
        (lambda: pytest.skip("not here"), SkipTest, "not here"),
        (raise_unpicklable, RuntimeError, "ValueError.*holds"),
    ],
)
def test_other_endings(fn, error, message):
    with pytest.raises(error, match=message):
        MultiProcessRunner(fn, {"worker": 1}).run()


def test_failure_that_the_test_never_looked_at():
    def leave_after_it_has_ended():
        with MultiProcessRunner(os._exit, {"worker": 1}, args=(5,)) as runner:
            psutil.wait_procs(map(psutil.Process, filter(psutil.pid_exists, [runner.pid("worker 0")])))
            runner.kill("worker 0")

    with pytest.raises(ChildProcessError, match="status 5"):
        leave_after_it_has_ended()


def test_hang_shows_the_stack_of_every_process():
    child = "import threading; from shoal.testing.points import point\ndef in_child(): point('stuck')\nin_child()"

    with MultiProcessRunner(lambda: subprocess.run([sys.executable, "-c", child]), {"worker": 1}) as runner:
        runner.freeze("worker 0", at="stuck")
        runner.timeout = 0.01
        with pytest.raises(TimeoutError, match=r"(?s)worker 0 did not end.*in in_child.*Stacks of worker 0.*<lambda>"):
            runner.join()


def count(folder):
    path = folder / me().name
    for step in range(len(path.read_text()) if path.exists() else 0, 5):
        point(f"step {step}")
        with path.open("a") as file:
            file.write(os.environ.get("MARK", "a"))
    return path.read_text()


def test_kill_freeze_and_restart_at_a_point(tmp_path):
    with MultiProcessRunner(count, TWO, args=(tmp_path,), absent="worker 1") as runner:
        runner.kill("worker 0", at="step 2")
        assert runner.wait()["worker 0"].status == -signal.SIGKILL
        runner.start("worker 1")
        runner.freeze("worker 1", at="step 3")
        assert psutil.Process(runner.pid("worker 1")).status() == psutil.STATUS_STOPPED
        runner.restart("worker 0", env={"MARK": "b"})
        assert runner.join("worker 0") == {"worker 0": "aabbb"}
        assert (tmp_path / "worker 1").read_text() == "aaa"
        runner.resume("worker 1")
        assert runner.join() == {"worker 0": "aabbb", "worker 1": "aaaaa"}
        with pytest.raises(AssertionError, match=r"worker 1 ended without reaching the point 'step 9'.*'step 4'"):
            runner.wait_for("step 9", "worker 1")


def test_signal_that_a_task_handles():
    def work():
        signal.signal(signal.SIGTERM, lambda *_: os._exit(143))
        point("ready")
        hang()

    with MultiProcessRunner(work, {"worker": 1}) as runner:
        runner.kill("worker 0", at="ready", signal=signal.SIGTERM)
        assert runner.wait()["worker 0"].status == 143


def test_mistakes():
    with pytest.raises(ValueError, match=r"no task named 'workr 1'\. Did you mean 'worker 1'"):
        MultiProcessRunner(print, TWO).kill("workr:1")
    with pytest.raises(RuntimeError, match="worker 0 has not been started"):
        MultiProcessRunner(print, TWO).join()
    with pytest.raises(TypeError, match="no function for 'ps'"):
        MultiProcessRunner({"worker": print}, {"worker": 1, "ps": 1})
    with pytest.raises(ValueError, match="no job with tasks"):
        MultiProcessRunner(print, {"worker": 0})


KILLED_TESTS = """
import os, subprocess, threading
from shoal.testing import MultiProcessRunner, point

def work():
    print(os.getppid(), os.getpid(), subprocess.Popen(["sleep", "600"]).pid)
    point("ready")

with MultiProcessRunner(work, {"worker": 1}) as runner:
    runner.freeze("worker 0", at="ready")
    print(runner.output("worker 0"), flush=True)
    threading.Event().wait()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Needs pidfd_open.")
def test_nothing_outlives_killed_tests(tmp_path):
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", KILLED_TESTS], stdout=subprocess.PIPE, env=environment) as tests:
        processes = [os.pidfd_open(int(pid)) for pid in tests.stdout.readline().split()]
        tests.kill()
    assert len(processes) == 3
    for process in processes:
        assert select.select([process], [], [], 60)[0]
        os.close(process)
    assert not list(tmp_path.glob("shoal-*"))
