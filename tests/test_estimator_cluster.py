"""One program as every task of a real cluster, and as the client of one, while tasks are killed and restarted."""

import json
import os
import signal
import subprocess
import sys
import traceback
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from estimator_jobs import At, X, Y, estimator, in_order, loss_fn, model_fn, plainly, saved_steps, shuffled, weights_of
from torch import nn
from torch.testing import assert_close

import shoal
from shoal.cluster.ports import free_addresses
from shoal.testing import MultiProcessRunner, point

STEPS = 12
IN_STEP = {"chief": 1, "worker": 1, "evaluator": 1}
WITH_SERVERS = {"chief": 1, "worker": 2, "ps": 2, "evaluator": 1}
EXAMPLE = Path(__file__).parents[1] / "examples/estimator_digits.py"
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("SHOAL_KEY", "a key for the tests of the Estimator")


def counting_model_fn(params):
    """Each step adds 1 to a buffer, so that none can be lost or doubled unseen."""

    def counting_loss(model, batch):
        if model.training:
            model.steps += 1
        else:
            point("evaluating")
        return loss_fn(model, batch)

    spec = model_fn({"parts": {"loss_fn": counting_loss}})
    spec.model.register_buffer("steps", torch.tensor(0))
    return spec


def program(folder, hooks=(), strategy=None, unlists=False, input_fn=shuffled, **evaluation):
    if unlists:
        described = json.loads(os.environ["TF_CONFIG"])
        del described["cluster"]["evaluator"]
        os.environ["TF_CONFIG"] = json.dumps(described)
    job = estimator(
        folder, strategy and strategy(), None, counting_model_fn, save_checkpoints_steps=4, keep_checkpoint_max=1
    )
    marks = [At(step, partial(mark, job.model_dir)) for step in (2, 6, STEPS)]
    return shoal.train_and_evaluate(
        job,
        shoal.TrainSpec(input_fn, STEPS, [*marks, *hooks]),
        shoal.EvalSpec(in_order, exporters=shoal.LatestExporter(), **evaluation),
    )


def mark(folder, run):
    saved_steps(folder)  # This waits for the write that is under way.
    point(f"step {run.step}")


def check_the_end(folder, results, *, is_in_step, steps=STEPS, input_fn=shuffled):
    """The last checkpoint has exactly so many steps, and is the one that was evaluated and exported."""
    assert [name for name, metrics in results.items() if metrics] == ["evaluator 0"]
    state, model = torch.load(folder / f"export/latest/step-{steps:09}.pt"), plainly(steps, input_fn)
    assert state.pop("steps") == saved_steps(folder)[-1] == results["evaluator 0"]["global_step"] == steps
    if is_in_step:
        assert_close(state, model.state_dict())
    model.load_state_dict(state)
    assert results["evaluator 0"]["loss"] == pytest.approx(loss_fn(model, (X, Y)).item())


@pytest.mark.parametrize("victim", ["chief 0", "worker 0"])
def test_a_synchronous_job_that_loses_a_trainer_ends_with_the_same_weights(tmp_path, victim):
    with MultiProcessRunner(program, IN_STEP, args=(tmp_path,)) as runner:
        runner.wait_for("step 6", "chief 0", "worker 0")
        runner.kill(victim)
        runner.resume()
        (survivor,) = {"chief 0", "worker 0"} - {victim}
        assert isinstance(runner.wait(survivor)[survivor].error, shoal.UnavailableError)
        runner.restart("chief 0", "worker 0")
        check_the_end(tmp_path, runner.join(), is_in_step=True)
        assert "step 5/12" in runner.output("chief 0")


@pytest.mark.parametrize("victim", ["chief 0", "worker 1", "ps 1", slow("ps 0")])
def test_a_job_with_servers_needs_only_the_lost_task_restarted(tmp_path, victim):
    with MultiProcessRunner(program, WITH_SERVERS, args=(tmp_path,)) as runner:
        runner.wait_for("step 2", "chief 0")
        runner.restart(victim)
        runner.resume()
        check_the_end(tmp_path, runner.join(), is_in_step=False)


@pytest.mark.parametrize("strategy", [None, slow(shoal.ParameterServerStrategy)], ids=["named", "built"])
def test_servers_wait_for_a_chief_that_was_preempted(tmp_path, strategy):
    options = {"strategy": strategy, "input_fn": in_order}
    with MultiProcessRunner(
        program, {**WITH_SERVERS, "worker": 1, "ps": 1}, args=(tmp_path,), kwargs=options
    ) as runner:
        runner.kill("chief 0", at="step 2", signal=signal.SIGTERM)
        assert runner.wait("chief 0")["chief 0"].status == 143
        runner.restart("chief 0")
        check_the_end(tmp_path, runner.join(), is_in_step=True, input_fn=in_order)  # There is one worker.


@pytest.mark.parametrize("unlists", [False, True], ids=["listed", "unlisted"])
def test_the_chief_outlives_an_evaluator_that_is_killed_and_restarted(tmp_path, unlists):
    options = {"unlists": unlists, "throttle_secs": 3600, "strategy": shoal.MultiWorkerMirroredStrategy}
    with MultiProcessRunner(program, IN_STEP, args=(tmp_path,), kwargs=options, absent=["evaluator 0"]) as runner:
        runner.wait_for("step 6", "chief 0")
        runner.start("evaluator 0")
        runner.kill("evaluator 0", at="evaluating")
        runner.restart("evaluator 0")
        runner.wait_for("evaluating", "evaluator 0")
        runner.resume("chief 0")
        runner.wait_for(f"step {STEPS}", "chief 0")
        assert saved_steps(tmp_path) == [4, 8]  # Only one is to be kept, but step 4 is being read.
        runner.resume()
        check_the_end(tmp_path, runner.join(), is_in_step=True)


def test_trainers_stop_early_on_what_the_evaluator_has_found(tmp_path):
    class Stopping(shoal.Hook):
        def after_evaluate(self, run, metrics):
            run.stop()

    def wait_for_the_evaluator(run):
        files = estimator(tmp_path)._files
        while not files.steps("evaluations", ".json"):
            files.pause()

    hooks = [At(5, wait_for_the_evaluator), Stopping()]
    check_the_end(
        tmp_path, MultiProcessRunner(program, IN_STEP, args=(tmp_path, hooks)).run(), is_in_step=True, steps=8
    )


def test_neither_side_waits_for_ever_for_the_other(tmp_path):
    brief = {"SHOAL_STARTUP_TIMEOUT": "0.2"}
    cluster = {"chief": 1, "evaluator": 1}
    with MultiProcessRunner(program, cluster, args=(tmp_path,), env=brief, absent=["chief 0"]) as runner:
        assert "no sign of the chief" in str(runner.wait("evaluator 0")["evaluator 0"].error)
        runner.start("chief 0")
        assert runner.join("chief 0")["chief 0"]["global_step"] == STEPS


def test_a_strategy_that_does_not_span_the_cluster_is_refused(tmp_path):
    with MultiProcessRunner(program, {"worker": 2}, args=(tmp_path, (), lambda: "mirrored")) as runner:
        assert all("does not span the cluster" in str(outcome.error) for outcome in runner.wait().values())
    assert not list(tmp_path.iterdir())


def test_one_asynchronous_worker_gives_plain_numbers(tmp_path):
    def run():
        with estimator(tmp_path, clip_grad_norm=0.3, accumulate_batches=3) as job:
            return job.train(in_order, steps=2).train(in_order, steps=3).evaluate(in_order), list(job.predict(in_order))

    metrics, predictions = MultiProcessRunner(run, {"worker": 2, "ps": 1}).run()["worker 0"]
    model = plainly(5, in_order, batches_per_step=3, clip=0.3)
    assert metrics["loss"] == pytest.approx(loss_fn(model, (X, Y)).item())
    assert_close(torch.stack(predictions), model(X).detach())


@pytest.mark.slow
def test_no_task_assembles_a_table_to_train_evaluate_or_export_it(tmp_path):
    rows, width = 500_000, 128
    ids = torch.randint(rows, (25, 2))

    def with_table():
        model = nn.Sequential(nn.EmbeddingBag(rows, width, sparse=True), nn.Linear(width, 3))
        return shoal.EstimatorSpec(model, torch.optim.SGD(model.parameters(), lr=0.1), loss_fn)

    def private_memory():
        usage = psutil.Process().memory_info()
        return usage.rss - usage.shared

    def run():
        before, save, seen = private_memory(), torch.save, []
        torch.save = lambda *args, **kwargs: (save(*args, **kwargs), seen.append(private_memory()))
        job = estimator(
            tmp_path, partial(shoal.ParameterServerStrategy, None, shoal.FixedShardsPartitioner(2)), None, with_table
        )
        evaluation = shoal.EvalSpec(lambda: [(ids, Y)], exporters=shoal.LatestExporter())
        metrics = shoal.train_and_evaluate(job, shoal.TrainSpec(lambda: [(ids, Y)], 3), evaluation)
        return metrics, max(seen) - before

    metrics, growth = MultiProcessRunner(run, {"chief": 1, "worker": 1, "ps": 2}).run()["chief 0"]
    assert growth < 0.9 * rows * width * 4  # The pieces in which it is streamed add up to about 0.4.
    state = torch.load(tmp_path / "export/latest/step-000000003.pt", mmap=True)
    scores = state["0.weight"][ids].mean(1) @ state["1.weight"].T + state["1.bias"]
    assert metrics["loss"] == pytest.approx(nn.functional.cross_entropy(scores, Y).item())


def coordinated(**options):
    def describe(strategy):
        context = shoal.get_current_worker_context()
        context.wait_for_other_workers()
        print(f"This is {context.task_type} {context.task_id}.")
        return context.is_chief, context.num_workers, strategy.reduce("sum", strategy.run(lambda: 1)).item()

    result = shoal.run_distribute_coordinator(describe, eval_fn=describe, **options)
    assert shoal.get_current_worker_context() is None
    return result


def test_independent_workers_each_run_the_function_of_their_role():
    results = MultiProcessRunner(coordinated, IN_STEP).run()
    assert results == {"chief 0": (True, 2, 2), "worker 0": (False, 2, 2), "evaluator 0": (True, 0, 1)}


@contextmanager
def served(**counts):
    cluster = {job: list(map(str, free_addresses(count))) for job, count in counts.items()}
    with MultiProcessRunner(lambda: shoal.Server().join(), cluster):
        yield cluster


def test_a_standalone_client_trains_on_served_tasks(tmp_path, capsys):
    hook = At(1, lambda run: print(f"A hook on worker {shoal.get_current_worker_context().task_id}."))
    with served(worker=2) as cluster:
        job = estimator(tmp_path, remote_cluster=cluster)
        metrics = shoal.train_and_evaluate(job, shoal.TrainSpec(shuffled, 5, hook), shoal.EvalSpec(in_order))
    assert_close(weights_of(job), plainly(5).state_dict())
    assert metrics["loss"] == pytest.approx(loss_fn(plainly(5), (X, Y)).item())
    shown = capsys.readouterr()
    assert shown.out == "A hook on worker 0.\n"
    assert "step 5/5" in shown.err


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_standalone_client_sees_errors_saves_when_interrupted_and_uses_its_tasks_again(tmp_path, capsys):
    def failing_input():
        return {0: shuffled()}[shoal.get_current_worker_context().task_id]

    with served(worker=2) as cluster:
        job = estimator(tmp_path, remote_cluster=cluster)
        with pytest.raises(KeyError) as raised:
            job.train(failing_input, max_steps=5)
        assert all(part in "".join(traceback.format_exception(raised.value)) for part in ("failing_input", "worker 1"))
        client = os.getpid()
        with pytest.raises(KeyboardInterrupt):
            job.train(shuffled, At(3, lambda run: os.kill(client, signal.SIGINT)), max_steps=10**9)
        (saved,) = saved_steps(tmp_path)
        metrics = job.train(shuffled, steps=2).evaluate(in_order)
        assert metrics["global_step"] == saved + 2
        assert metrics["loss"] == pytest.approx(loss_fn(plainly(saved + 2), (X, Y)).item())
        assert_close(torch.stack(list(job.predict(in_order))), plainly(saved + 2)(X).detach())
        assert coordinated(mode="standalone_client", cluster_spec=cluster) == (True, 2, 2)
    assert "This is worker 1." in capsys.readouterr().out


def run_example(folder, options="", launch="", remote=None):
    command = [sys.executable, *(["-m", "shoal", "launch", *launch.split()] if launch else []), EXAMPLE, folder]
    command += ["--steps", "200", *options.split(), *(["--remote", json.dumps(remote)] if remote else [])]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    print(metrics := json.loads(output[output.rindex("{") :]))
    assert metrics["global_step"] == 200
    assert metrics["accuracy"] > 0.85
    return torch.load(folder / "export/latest/step-000000200.pt")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return run_example(tmp_path_factory.mktemp("alone"))


EXAMPLE_RUNS = {
    "mirrored": {"options": "--strategy mirrored --cpus 2"},
    "central_storage": {"options": "--strategy central_storage --cpus 2"},
    "mesh": {"options": "--strategy mesh --cpus 2"},
    "workers": {"launch": "--workers 2 --evaluator"},
    "mesh_of_workers": {"launch": "--workers 2", "options": "--strategy mesh"},
    "servers": {"launch": "--chief --workers 2 --ps 1 --evaluator"},
    "client_of_workers": {"served": {"worker": 2}},
    "client_of_servers": {"served": {"chief": 1, "worker": 2, "ps": 1, "evaluator": 1}},
}


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", EXAMPLE_RUNS)
def test_the_example_runs_unchanged_under_every_strategy_and_in_both_modes(tmp_path, alone, name):
    how = dict(EXAMPLE_RUNS[name])
    with served(**how.pop("served")) if "served" in how else nullcontext() as cluster:
        weights = run_example(tmp_path, remote=cluster, **how)
    if "servers" not in name:
        print("The largest difference:", max((weights[key] - alone[key]).abs().max() for key in alone))
        assert_close(weights, alone)
