"""Clusters of real tasks, which are killed, frozen and started late."""

import json
import os
import random
import secrets
import signal
from pathlib import Path

import pytest
import torch
from torch import nn

import shoal
from shoal.parameter_server.outpost import Outpost
from shoal.remote.link import Link
from shoal.testing import MultiProcessRunner, point

MOMENTS = ["stage 1", "stage 2", "commit 1", "commit 2", "end"]


def cluster(fn, *args, workers=1, absent=(), chiefs=1, **env):
    tasks = {"chief": chiefs, "worker": workers, "ps": 2}
    env = {"SHOAL_KEY": secrets.token_hex(32), "OMP_NUM_THREADS": 1, **env}
    return MultiProcessRunner(fn, {job: n for job, n in tasks.items() if n}, args=args, absent=absent, env=env)


def mark_moments():
    """Puts a point after each server has had its part of each phase of a transaction."""
    send, end, sent = Link.send, Outpost.end, {"stage": 0, "commit": 0}

    def send_and_wait(link, body, blobs=()):
        send(link, body, blobs)
        phases = [phase for phase in sent if phase.encode() in body]
        if len(phases) == 1:
            link.socket.poll()
            sent[phases[0]] = sent[phases[0]] % 2 + 1
            point(f"{phases[0]} {sent[phases[0]]}")

    Link.send, Outpost.end = send_and_wait, lambda store: (end(store), point("end"))


class Ledger(nn.Module):
    """Each row counts the updates, and adds up a number that differs between attempts. Each server has one row."""

    def __init__(self):
        super().__init__()
        self.rows = nn.Parameter(torch.zeros(2, 2, dtype=torch.float64))
        self.table = nn.Embedding.from_pretrained(self.rows.detach().clone(), freeze=False, sparse=True)
        self.steps = shoal.Variable(0)
        self.optimizer = torch.optim.SGD([self.rows, self.table.weight], lr=1)

    def forward(self, updates=2):
        for _ in range(updates):
            entry = torch.tensor([1, secrets.randbelow(1 << 20)])
            self.optimizer.zero_grad()
            (-(self.rows + self.table(torch.arange(2))) * entry).sum().backward()
            self.optimizer.step()
        self.steps.assign_add(1)

    def audit(self):
        rows = [*self.rows.tolist(), *self.table.weight.tolist()]
        assert rows == [rows[0]] * 4, "An update was applied in part."
        return int(self.steps), rows[0][0] / 2


def start(**options):
    if shoal.TFConfigClusterResolver().task_type == "worker":
        mark_moments()
    strategy = shoal.ParameterServerStrategy(variable_partitioner=shoal.FixedShardsPartitioner(2), **options)
    with strategy.scope():
        return shoal.ClusterCoordinator(strategy), Ledger()


def train(steps, **options):
    coordinator, ledger = start(**options)
    with coordinator.strategy:
        for _ in range(steps):
            coordinator.schedule(ledger)
    return ledger.audit()


@pytest.mark.parametrize("shared_memory", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_each_update_is_applied_once_and_whole_wherever_its_worker_dies(shared_memory):
    with cluster(lambda: train(12, shared_memory=shared_memory)) as runner:
        for moment in MOMENTS:
            runner.kill("worker 0", at=moment)
            runner.start("worker 0")
        assert runner.join() == {"chief 0": (12, 12), "worker 0": None, "ps 0": None, "ps 1": None}


def test_every_worker_follows_a_scheduler_that_the_function_steps():
    def script():
        coordinator, ledger = start(max_staleness=0)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(ledger.optimizer, 0.5)

        def step():
            point(f"step {scheduler.last_epoch}")
            rate = ledger.optimizer.param_groups[0]["lr"]
            scheduler.step()
            return rate

        with coordinator.strategy:
            return coordinator.fetch([coordinator.schedule(step) for _ in range(4)]), scheduler.get_last_lr()

    with cluster(script) as runner:
        runner.kill("worker 0", at="step 2")
        runner.start("worker 0")
        assert runner.join()["chief 0"] == ([1, 0.5, 0.25, 0.125], [0.0625])


def train_until(stop):
    coordinator, ledger = start()
    scheduled = 0
    with coordinator.strategy:
        while not Path(stop).exists():
            coordinator.schedule(ledger)
            scheduled += 1
    return scheduled, *ledger.audit()


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_no_update_is_lost_or_doubled_over_a_hundred_kills(tmp_path):
    choose = random.Random(0).choice
    with cluster(train_until, tmp_path / "stop", workers=3) as runner:
        for _ in range(100):
            runner.kill(worker := f"worker {choose(range(3))}", at=choose(MOMENTS))
            runner.start(worker)
        (tmp_path / "stop").touch()
        scheduled, *applied = runner.join()["chief 0"]
    assert applied == [scheduled, scheduled]


def test_a_frozen_worker_is_replaced_and_changes_nothing_when_it_returns():
    def script():
        coordinator, ledger = start()
        with coordinator.strategy:
            coordinator.fetch([coordinator.schedule(ledger) for _ in range(4)])
            point("replaced")
            coordinator.fetch([coordinator.schedule(ledger) for _ in range(4)])
        return ledger.audit()

    with cluster(script, workers=2, absent="worker 1", SHOAL_HEARTBEAT_TIMEOUT=3) as runner:
        runner.freeze("worker 0", at="stage 2")
        runner.start("worker 1")
        runner.wait_for("replaced", "chief 0")
        runner.kill("worker 1")
        runner.resume("worker 0")
        assert runner.join()["chief 0"] == (8, 8)


def test_a_call_that_runs_again_sees_the_script_as_it_was():
    def script():
        coordinator, results = start()[0], []
        with coordinator.strategy:
            for number in range(6):
                results.append(coordinator.schedule(lambda: (point(f"call {number}"), number)[1]))  # noqa: B023
                if number == 0:
                    point("first scheduled")
            coordinator.fetch(results[1:])
            point("others done")
            return coordinator.fetch(results)

    with cluster(script, workers=2, absent="worker 1") as runner:
        runner.wait_for("first scheduled", "chief 0")
        runner.wait_for("call 0", "worker 0")
        runner.start("worker 1")
        runner.resume("chief 0")
        runner.wait_for("call 3", "worker 1")
        runner.kill("worker 0")
        runner.start("worker 0")
        assert runner.join()["chief 0"] == list(range(6))


def test_a_worker_that_nobody_was_told_of_joins_late():
    def script():
        document = json.loads(os.environ["TF_CONFIG"])
        listed, task = document.pop("cluster"), document["task"]
        own = listed[task["type"]][task["index"]]
        sparse = {"ps": [own]} if task["type"] == "ps" else {"ps": listed["ps"], "worker": {task["index"]: own}}
        os.environ["TF_CONFIG"] = json.dumps({**document, "sparseCluster": sparse})
        with shoal.ParameterServerStrategy(num_workers=2) as strategy:
            coordinator = shoal.ClusterCoordinator(strategy)
            dataset = coordinator.create_per_worker_dataset(lambda context: [context.input_pipeline_id])
            result = coordinator.schedule(list, (dataset,))
            point("scheduled")
            return result.fetch()

    with cluster(script, chiefs=0, workers=3, absent=["worker 1", "worker 2"]) as runner:
        runner.wait_for("scheduled", "worker 0")
        runner.start("worker 2")
        assert runner.join() == {"worker 0": [1], "worker 2": None, "ps 0": None, "ps 1": None}


def train_with_checkpoints(directory):
    coordinator, ledger = start()
    with coordinator.strategy as strategy:
        checkpoint = shoal.Checkpoint(strategy, directory, model=ledger, optimizer=ledger.optimizer)
        step, errors = checkpoint.restore() or 0, []
        while step < 9:
            try:
                for _ in range(3):
                    coordinator.schedule(ledger)
                coordinator.join()
                checkpoint.save(step := step + 3)
                checkpoint.wait()
                point(f"saved {step}")
            except shoal.UnavailableError as error:
                errors.append(str(error))
                with pytest.raises(shoal.UnavailableError, match="ps 1"):
                    ledger.rows.sum()
                point("unavailable")
                step = checkpoint.restore()
    return ledger.audit(), errors


def test_the_job_goes_on_from_its_checkpoint_after_losing_the_chief_and_then_a_server(tmp_path):
    with cluster(train_with_checkpoints, tmp_path) as runner:
        runner.kill("chief 0", at="saved 3")
        runner.start("chief 0")
        runner.wait_for("saved 6", "chief 0")
        runner.resume("chief 0")
        runner.wait_for("commit 2", "worker 0")
        runner.kill("ps 1")
        runner.wait_for("unavailable", "chief 0")
        runner.start("ps 1")
        audit, [error] = runner.join()["chief 0"]
    assert audit == (9, 9)
    assert "ps 1" in error
    with shoal.OneDeviceStrategy("cpu") as strategy:
        ledger = Ledger()
        assert shoal.Checkpoint(strategy, tmp_path, model=ledger, optimizer=ledger.optimizer).restore() == 9
        assert ledger.audit() == (9, 9)


@pytest.mark.slow
def test_a_frozen_server_is_lost_and_a_busy_worker_is_not():
    def script():
        coordinator, ledger = start()
        with coordinator.strategy as strategy:
            assert strategy.run(lambda: __import__("ctypes").PyDLL(None).sleep(5)) == 0  # It holds the GIL.
            strategy.run(ledger)
            point("trained")
            with pytest.raises(shoal.UnavailableError, match=r"ps 0 .* silent for 3 s"):
                strategy.run(ledger)

    with cluster(script, SHOAL_HEARTBEAT_TIMEOUT=3) as runner:
        runner.wait_for("trained", "chief 0")
        assert "elsewhere" not in runner.output("chief 0")
        runner.freeze("ps 0")
        runner.join("chief 0", "worker 0", "ps 1")


def test_staleness_is_bounded():
    def script():
        coordinator, ledger = start(max_staleness=1)

        def step(hold):
            before = int(ledger.steps)
            point("held" if hold else "free")
            missed = int(ledger.steps) - before
            ledger.steps.assign_add(1)
            return missed

        with coordinator.strategy:
            results = [coordinator.schedule(step, (index == 0,)) for index in range(30)]
            results[1].fetch()
            point("overtaken")
            assert int(ledger.steps) == 1
            point("checked")
            return coordinator.fetch(results)

    with cluster(script, workers=3, absent=["worker 1", "worker 2"]) as runner:
        runner.wait_for("held", "worker 0")
        runner.start("worker 1", "worker 2")
        runner.wait_for("checked", "chief 0")
        missed = runner.join()["chief 0"]
    assert missed[0] == max(missed) == 1


@pytest.mark.parametrize("odd_one", ["chief 0", pytest.param("worker 0", marks=pytest.mark.slow)])
def test_a_task_with_another_key_fails_at_start_up(odd_one):
    with cluster(train, 1, absent=odd_one) as runner:
        runner.start(odd_one, env={"SHOAL_KEY": secrets.token_hex(32)})
        error = runner.wait(odd_one)[odd_one].error
        assert isinstance(error, PermissionError)
        assert "SHOAL_KEY" in str(error)
        runner.close()


@pytest.mark.slow
def test_a_local_cluster_replaces_its_workers_and_gives_up_a_function_that_kills_them(monkeypatch):
    monkeypatch.setattr("shoal.parameter_server.dispatcher.MOST_WORKERS_LOST", 2)
    monkeypatch.setenv("SHOAL_KEY", secrets.token_hex(32))
    with shoal.ParameterServerStrategy(num_workers=1) as strategy:
        with pytest.raises(shoal.UnavailableError, match="2 workers were lost"):
            strategy.run(lambda: os.kill(os.getpid(), signal.SIGKILL))
        worker = strategy.run(os.getpid)
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)
