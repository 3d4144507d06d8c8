"""The Estimator gives plain PyTorch's numbers, resumes, and refuses what would lose or spoil a job."""

import io
import itertools
import json
import logging
import os
import signal
import sys
from functools import partial

import pytest
import setups
import torch
import torchmetrics
from estimator_jobs import (
    At,
    X,
    Y,
    contents,
    estimator,
    generated,
    in_order,
    loss_fn,
    plainly,
    saved_steps,
    shuffled,
    weights_of,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import shoal
from shoal.estimator import reporting
from shoal.estimator.inputs import WorkerInput
from shoal.estimator.step import Split
from shoal.runtime import waiting
from shoal.testing import Combination, MultiProcessRunner, strategies

SHARDED = Combination("mesh_shard2_cpu", lambda: shoal.MeshStrategy(mesh={"shard": 2}, device="cpu"))
SPLIT = Combination("mesh_model2_cpu", lambda: shoal.MeshStrategy(mesh={"model": 2}, device="cpu"))
IN_STEP = [setups.ONE_DEVICE, setups.MIRRORED_2, setups.CENTRAL_2, "multi_worker_mirrored_2x1_cpu"]
in_step = strategies(*IN_STEP, *setups.slow(SHARDED, SPLIT, setups.TWO_HOSTS_2X2))
replicated = strategies(setups.ONE_DEVICE, setups.MIRRORED_2, "multi_worker_mirrored_2x1_cpu")


@in_step
def test_training_evaluation_and_prediction_give_plain_numbers(strategy, tmp_path):
    trained = estimator(tmp_path, strategy, clip_grad_norm=0.3, accumulate_batches=3).train(shuffled, max_steps=5)
    model = plainly(5, batches_per_step=3, clip=0.3)
    assert_close(weights_of(trained), model.state_dict())
    accuracy = (model(X).argmax(1) == Y).sum().item() / len(X)
    expected = {"loss": loss_fn(model, (X, Y)).item(), "accuracy": accuracy, "global_step": 5}
    assert (metrics := trained.evaluate(in_order)) == pytest.approx(expected, rel=1e-12)
    assert json.loads(json.dumps(metrics)) == metrics
    assert trained.evaluate(in_order, steps=1)["loss"] == pytest.approx(loss_fn(model, (X[:8], Y[:8])).item())
    assert_close(torch.stack(list(trained.predict(in_order))), model(X).detach())


@replicated
@pytest.mark.parametrize("input_fn", [shuffled, generated])
def test_a_job_that_is_resumed_and_evaluated_ends_as_one_that_is_left_alone(strategy, tmp_path, input_fn):
    params = {"dropout": 0.3}
    alone = estimator(tmp_path / "alone", strategy, params).train(input_fn, max_steps=9)
    for steps in (3, 4, 9):  # In the middle of an epoch, and at its end.
        disturbed = estimator(tmp_path / "disturbed", strategy, params, save_checkpoints_steps=2)
        metrics = shoal.train_and_evaluate(disturbed, shoal.TrainSpec(input_fn, steps), shoal.EvalSpec(shuffled))
    assert metrics["global_step"] == 9
    assert_close(weights_of(disturbed), weights_of(alone), rtol=0, atol=0)


@replicated
def test_an_input_fn_that_takes_the_context_makes_per_replica_batches(strategy, tmp_path):
    def input_fn(input_context, params):
        size = input_context.get_per_replica_batch_size(params["batch"])
        batches = list(zip(X[:24].split(size), Y[:24].split(size), strict=True))
        return batches[input_context.input_pipeline_id :: input_context.num_input_pipelines]

    trained = estimator(tmp_path, strategy, {"batch": 8}).train(input_fn, max_steps=4)
    assert_close(weights_of(trained), plainly(4, lambda: list(in_order())[:3]).state_dict())


@replicated
def test_torchmetrics_objects_see_each_example_of_each_evaluation_once(strategy, tmp_path):
    matrix = torchmetrics.ConfusionMatrix("multiclass", num_classes=3)
    both = torchmetrics.MetricCollection([torchmetrics.AUROC("multiclass", num_classes=3)])

    def updating(model, batch):
        for metric in (matrix, both):
            metric.update(model(batch[0]), batch[1])
        return {"matrix": matrix, "more": both, "size": batch[0].abs().mean()}

    trained = estimator(tmp_path, strategy, {"parts": {"metrics_fn": updating}}).train(shuffled, max_steps=2)
    scores, functional = plainly(2)(X), torchmetrics.functional
    for _ in range(2):
        metrics = trained.evaluate(in_order)
        assert metrics["matrix"] == functional.confusion_matrix(scores, Y, "multiclass", num_classes=3).tolist()
        assert metrics["more/MulticlassAUROC"] == pytest.approx(
            functional.auroc(scores, Y, "multiclass", num_classes=3).item()
        )
        assert metrics["size"] == pytest.approx(X.abs().mean().item())


def sparse_model_fn():
    torch.manual_seed(1)
    model = nn.Sequential(nn.EmbeddingBag(20, 4, sparse=True), nn.Linear(4, 3)).double()
    optimizers = [torch.optim.SGD(model[0].parameters(), lr=0.5), torch.optim.Adam(model[1].parameters())]
    return shoal.EstimatorSpec(model=model, optimizer=optimizers, loss_fn=loss_fn)


def ids():
    return DataLoader(TensorDataset((X.abs() * 5).long(), Y), batch_size=8)


@replicated
def test_sparse_and_dense_optimizers_are_clipped_together(strategy, tmp_path):
    trained = estimator(tmp_path, strategy, model_fn=sparse_model_fn, clip_grad_norm=0.1).train(ids, max_steps=5)
    dense = sparse_model_fn()
    dense.model[0].sparse = False
    assert_close(weights_of(trained), plainly(5, ids, clip=0.1, spec=dense).state_dict())


@strategies(setups.ONE_DEVICE, setups.MIRRORED_2)
@pytest.mark.parametrize("precision", ["bfloat16", torch.float16])
def test_mixed_precision_computes_in_that_type_and_stays_near_full_precision(strategy, tmp_path, precision):
    def build(expected):
        def checking(model, batch):
            assert str(model(batch[0].float()).dtype).endswith(str(expected))
            return loss_fn(model, (batch[0].float(), batch[1]))

        torch.manual_seed(1)
        return shoal.EstimatorSpec(model := nn.Linear(4, 3), torch.optim.SGD(model.parameters(), lr=0.3), checking)

    settings = {"mixed_precision": precision, "clip_grad_norm": 0.5}
    trained = estimator(tmp_path, strategy, model_fn=partial(build, precision), **settings)
    trained.train(in_order, steps=2).train(in_order, steps=1)
    full = plainly(3, in_order, clip=0.5, spec=build("float32"))
    assert_close(weights_of(trained), full.state_dict(), rtol=0, atol=0.01)


@replicated
def test_a_hook_on_one_task_stops_them_all_at_that_step(strategy, tmp_path):
    calls = []

    class Recording(shoal.Hook):
        def __getattribute__(self, name):
            return lambda run, *_: calls.append((name, run.step))

    is_last_task = strategy._tasks.rank == strategy._tasks.size - 1
    spec = shoal.TrainSpec(shuffled, hooks=[Recording(), *[At(3, lambda run: run.stop())] * is_last_task])
    shoal.train_and_evaluate(estimator(tmp_path, strategy, save_checkpoints_steps=2), spec, shoal.EvalSpec(in_order))
    steps = [("after_step", 1), ("after_step", 2), ("after_evaluate", 2), ("after_step", 3), ("after_evaluate", 3)]
    assert calls == [("begin", 0), *steps, ("end", 3)]
    assert saved_steps(tmp_path) == [2, 3]


@replicated
def test_a_loss_that_is_not_finite_on_one_replica_stops_all_and_is_not_saved(strategy, tmp_path):
    spoilt = X.clone()
    spoilt[23] = torch.nan
    trained = estimator(tmp_path, strategy, save_checkpoints_steps=1)
    with pytest.raises(FloatingPointError, match="loss of step 3 is nan"):
        trained.train(lambda: DataLoader(TensorDataset(spoilt, Y), batch_size=8), max_steps=9)
    strategy._tasks.exchange("the chief's write", None)
    assert_close(weights_of(trained), plainly(2, in_order).state_dict())


@replicated
def test_weights_that_a_finite_loss_has_spoilt_are_not_saved(strategy, tmp_path):
    estimator(tmp_path, strategy).train(shuffled, steps=1)
    params = {"parts": {"loss_fn": lambda model, batch: (model(batch[0]) * 0).sqrt().mean()}}
    with pytest.raises(FloatingPointError, match=r"`0\.weight` has become NaN"):
        estimator(tmp_path, strategy, params).train(shuffled, steps=1)
    assert saved_steps(tmp_path) == [1]


@pytest.mark.parametrize(("frozen", "expected"), [("", [True, True]), ("1", [True, False])])
def test_a_model_is_put_in_training_mode_but_for_parts_that_were_frozen(tmp_path, frozen, expected):
    def build():
        (spec := sparse_model_fn()).model.get_submodule(frozen).eval()
        return spec

    modes = []
    hook = At(1, lambda run: modes.extend(layer.training for layer in run.model))
    estimator(tmp_path, model_fn=build).train(ids, hook, steps=1)
    assert modes == expected


def test_early_stopping_and_exporters_remember_across_runs(tmp_path):
    scores = iter([0.5, 0.9, torch.nan, 0.9, 0.1, 0.1, 0.1])
    params = {"parts": {"metrics_fn": lambda model, batch: {"score": next(scores)}}}
    exporters = [shoal.LatestExporter(keep=2), shoal.BestExporter("score", "MAX")]

    def run(max_steps):
        hook = shoal.EarlyStopping("score", "max", patience=3)
        job = estimator(tmp_path, params=params, save_checkpoints_steps=1, keep_checkpoint_max=1)
        specs = shoal.TrainSpec(shuffled, max_steps, hook), shoal.EvalSpec(in_order, 1, exporters=exporters)
        return shoal.train_and_evaluate(job, *specs)["global_step"]

    assert [run(3), run(100), run(100)] == [3, 5, 5]
    exported = {f"{path.parent.name} {int(path.stem[5:])}": path for path in tmp_path.glob("export/*/*.pt")}
    assert exported.keys() == {"best 2", "latest 4", "latest 5"}
    assert_close(torch.load(exported["best 2"], weights_only=True), plainly(2).state_dict())
    assert saved_steps(tmp_path) == [5]


def test_throttling_passes_checkpoints_over_but_not_the_last(tmp_path):
    specs = shoal.TrainSpec(shuffled, 4), shoal.EvalSpec(in_order, throttle_secs=3600)
    shoal.train_and_evaluate(estimator(tmp_path, save_checkpoints_steps=1), *specs)
    assert [json.loads(path.read_text())["global_step"] for path in sorted(tmp_path.glob("evaluations/*"))] == [1, 4]


def test_exports_and_other_jobs_give_a_warm_start_that_a_checkpoint_overrides(tmp_path):
    first = estimator(f"memory://{tmp_path.name}").train(shuffled, max_steps=3)
    assert first.export() == f"{first.model_dir}/export/step-000000003.pt"
    for index, source in enumerate([first.model_dir, first.export(), first.export(tmp_path / "model.pt")]):
        second = estimator(tmp_path / str(index), params={"lr": 0}, warm_start_from=source).train(shuffled, steps=1)
        assert_close(weights_of(second, 1), plainly(3).state_dict())
    estimator(tmp_path / "0", warm_start_from=tmp_path / "gone").train(shuffled, steps=1)
    with pytest.raises(FileNotFoundError, match="gone has no checkpoint"):
        estimator(tmp_path / "new", warm_start_from=tmp_path / "gone").train(shuffled, steps=1)


def test_predictions_keep_their_nest(two, tmp_path):
    params = {"parts": {"predict_fn": lambda model, batch: {"name": batch["name"], "x": (batch["x"], None)}}}
    trained = estimator(tmp_path, two, params).train(shuffled, max_steps=1)
    batches = [{"name": ["a", "b", "c"], "x": torch.arange(3)}, {"name": ["d"], "x": torch.tensor([3])}]
    assert list(trained.predict(lambda: batches)) == [{"name": name, "x": (x, None)} for x, name in enumerate("abcd")]
    assert next(trained.predict(lambda: batches, yield_single_examples=False))["name"] == ["a", "b", "c"]


def test_sigterm_saves_first(tmp_path):
    hook = At(3, lambda run: os.kill(os.getpid(), signal.SIGTERM))
    with MultiProcessRunner(lambda: estimator(tmp_path).train(shuffled, hook, max_steps=9), {"worker": 1}) as runner:
        assert runner.wait()["worker 0"].status == 143
    assert saved_steps(tmp_path) == [3]
    assert_close(weights_of(estimator(tmp_path).train(shuffled, max_steps=9)), plainly(9).state_dict())


@pytest.mark.parametrize("input_fn", [shuffled, generated, lambda: list(shuffled())])
def test_asynchronous_workers_share_each_epoch_out_and_pick_it_up_where_the_job_is(input_fn):
    def read(worker, workers, count, taken=0):
        torch.manual_seed(worker)
        batches = WorkerInput(input_fn, {}, 7, shoal.InputContext(workers, worker, 1)).batches(taken)
        return [x[:, 0].tolist() for x, _ in itertools.islice(batches, count)]

    whole = read(0, 1, 12)
    assert sorted(itertools.chain(*whole[4:8])) == sorted(X[:, 0].tolist())
    assert [read(0, 2, 4), read(1, 2, 4)] == [[whole[i] for i in each] for each in ([0, 2, 5, 7], [1, 3, 4, 6])]
    assert read(0, 1, 3, taken=9) == whole[9:]
    assert read(5, 6, 1) == [whole[11]]  # There are more workers than batches.


def test_a_log_gets_plain_lines_and_a_terminal_a_bar(tmp_path, capsys, monkeypatch):
    estimator(tmp_path).train(shuffled, max_steps=3)
    assert (last := capsys.readouterr().err.splitlines()[-1]).startswith("step 3/3, loss ")
    assert last.endswith(" examples/s, 0:00:00 left")
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    for name, value in {"TERM": "xterm", "COLUMNS": "120"}.items():
        monkeypatch.setenv(name, value)
    estimator(tmp_path).train(shuffled, max_steps=6)
    assert all(part in terminal.getvalue() for part in ("━", "step 6/6, loss", "examples/s, 0:00:00 left"))


def scalars(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {tag: {each.step: each.value for each in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def test_tensorboard_gets_the_curves_and_the_straggler(two, tmp_path, caplog):
    def slow_on_one(model, batch):
        if shoal.get_replica_context().replica_id_in_sync_group and torch.is_grad_enabled():
            waiting.waits.seconds -= 100  # As far as its clock can tell, it has computed for that long.
        return loss_fn(model, batch)

    losses, params = [], {"parts": {"loss_fn": slow_on_one}}
    hooks = [At(step, lambda run: losses.append(run.loss)) for step in (3, 4)]
    job = estimator(tmp_path, two, params, tensorboard=None, save_summary_steps=2)
    with caplog.at_level(logging.WARNING):
        metrics = shoal.train_and_evaluate(job, shoal.TrainSpec(shuffled, 4, hooks), shoal.EvalSpec(in_order))
    train = scalars(tmp_path / "train")
    assert train["loss"][4] == pytest.approx(sum(losses) / 2)
    assert {"examples_per_second", "step_ms/input", "step_ms/compute", "step_ms/waiting"} < train.keys()
    assert train["busy_ms/replica 1"][2] > 100_000 > train["busy_ms/replica 0"][2]
    assert caplog.text.count("replica 1 is a straggler") == 1
    assert "straggler/text_summary" in EventAccumulator(str(tmp_path / "train")).Reload().Tags()["tensors"]
    assert scalars(tmp_path / "eval")["accuracy"] == {4: pytest.approx(metrics["accuracy"])}


def test_a_straggler_is_much_slower_than_the_others():
    def find(*seconds):
        found = reporting.find_straggler({f"r{i}": Split(each / 2, each / 2, 9) for i, each in enumerate(seconds)})
        return found and found[0]

    assert [find(1), find(1, 1.4), find(0.001, 0.003), find(1, 2, 1.1)] == [None, None, None, "r1"]


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        (("chief", 0), (True, 3, 1, 0)),
        (("worker", 1), (False, 3, 1, 2)),
        (("ps", 0), (False, 3, 1, 3)),
        (("evaluator", 0), (True, 0, 0, None)),
    ],
)
def test_the_config_knows_its_task(task, expected, monkeypatch):
    assert not shoal.should_run_distribute_coordinator(shoal.RunConfig())
    cluster = {"chief": ["localhost:1"], "worker": ["localhost:2", "localhost:3"], "ps": ["localhost:4"]}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": task[0], "index": task[1]}}))
    config = shoal.RunConfig()
    assert (config.task_type, config.task_id) == task
    assert (
        config.is_chief,
        config.num_worker_replicas,
        config.num_ps_replicas,
        config.global_id_in_cluster,
    ) == expected
    assert bool(config.cluster_spec) == (task[0] != "evaluator")
    assert shoal.should_run_distribute_coordinator(config)
    with pytest.raises(ValueError, match="remote_cluster is set, and this process is already"):
        shoal.RunConfig(remote_cluster=cluster)


REMOTE = {"worker": ["localhost:1"]}


def with_parts(folder, **parts):
    return estimator(folder, params={"parts": parts})


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda at: estimator(at, params={"width": 7}).train(shuffled, max_steps=9), "belongs to another model"),
        (lambda at: estimator(at, params={"width": 7}).evaluate(in_order), "belongs to another model"),
        (lambda at: estimator(at).train(list, max_steps=9), "input_fn has given no batches"),
        (lambda at: estimator(at).evaluate(lambda: iter(())), "input_fn has given no batches"),
        (lambda at: estimator(at / "new").evaluate(in_order), "has no checkpoint"),
        (lambda at: estimator(at).train(shuffled(), max_steps=9), "input_fn is a DataLoader. Give a function"),
        (lambda at: estimator(at).train(lambda: TensorDataset(X, Y), max_steps=9), "returned a TensorDataset"),
        (lambda at: estimator(at).train(lambda size: [], max_steps=9), "may take `params`"),
        (lambda at: estimator(at).train(shuffled), "would never end"),
        (lambda at: estimator(at).train(shuffled, steps=1, max_steps=9), "steps and max_steps are both set"),
        (lambda at: estimator(at).export(at), "is a directory"),
        (lambda at: estimator(at, model_fn=lambda: nn.Linear(1, 1)).train(shuffled, steps=1), "returned a Linear"),
        (lambda at: with_parts(at, loss_fn=nn.MSELoss()).train(shuffled, steps=1), "loss_fn is a MSELoss"),
        (lambda at: with_parts(at, loss_fn=lambda m, b: m(b[0])).train(shuffled, steps=1), "Return the mean loss"),
        (
            lambda at: with_parts(at, metrics_fn=lambda m, b: {"a": torchmetrics.MeanMetric()}).evaluate(in_order),
            "new objects",
        ),
        (lambda at: estimator(at, save_checkpoints_steps=1, save_checkpoints_secs=1), "are both set"),
        (lambda at: estimator(at, accumulate_batches=0), "accumulate_batches=0"),
        (lambda at: estimator(at, clip_grad_norm=-1), "clip_grad_norm=-1"),
        (lambda at: estimator(at, mixed_precision="int8"), "cannot be 'int8'"),
        (lambda at: estimator(at, "mirored"), "Did you mean 'mirrored'"),
        (lambda at: estimator(at, shoal.get_strategy(), remote_cluster=REMOTE), "Give its name, or a function"),
        (lambda at: estimator(at, remote_cluster={"ps": ["localhost:1"]}), "has no task that trains"),
        (
            lambda at: estimator(at, lambda: shoal.MirroredStrategy(["cpu"], loss_reduction="sum")).train(
                shuffled, steps=1
            ),
            "gives a mean",
        ),
        (lambda at: shoal.run_distribute_coordinator(print, mode="standalone_client"), "needs a cluster_spec"),
        (
            lambda at: estimator(at, eval_distribute="mesh", remote_cluster={**REMOTE, "ps": ["localhost:2"]}),
            "only serve",
        ),
        (lambda at: shoal.BestExporter("accuracy"), "mode='max' or mode='min'"),
        (lambda at: shoal.LatestExporter("../up"), "cannot be a folder's"),
        (lambda at: shoal.EvalSpec(in_order, exporters=[shoal.LatestExporter()] * 2), "a folder of its own"),
    ],
)
def test_mistakes_are_refused_with_the_cause_and_change_nothing(tmp_path, attempt, message):
    estimator(tmp_path).train(shuffled, max_steps=1)
    before = contents(tmp_path)
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        attempt(tmp_path)
    assert contents(tmp_path) == before
