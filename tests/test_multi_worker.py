"""What only several tasks can get wrong. Each test starts a cluster of its own."""

import ctypes
import logging
import os
import random
import signal
import sys
import threading

import numpy as np
import psutil
import pytest
import torch
from plain import assert_same, batches, loss_of, mlp, train, training_step
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import shoal
from shoal.collectives.group import Group
from shoal.collectives.relay import Relay
from shoal.runtime.network import hosts
from shoal.testing import MultiProcessRunner, point


def rank():
    return shoal.TFConfigClusterResolver().task_id


def join(replicas=1, *, apart=False, **options):
    """With `apart`, each task takes itself for a host of its own."""
    if apart:
        hosts.host_identity = lambda: str(rank())
    return shoal.MultiWorkerMirroredStrategy(None, shoal.CommunicationOptions(**options), devices=["cpu"] * replicas)


def on_tasks(fn, tasks=2, *args, **env):
    return list(MultiProcessRunner(fn, {"worker": tasks}, args=args, env=env).run().values())


either_way = pytest.mark.parametrize("apart", [False, True], ids=["one host", "two hosts"])


def plain_training(data):
    torch.manual_seed(0)
    model = mlp()
    step = training_step(model, torch.optim.Adam(model.parameters()))
    for batch in data:
        step(batch)
    return model.state_dict()


def test_with_no_cluster_it_is_one_worker():
    with shoal.get_distribution_strategy("multi_worker_mirrored", num_gpus=0) as strategy:
        assert (strategy.num_replicas_in_sync, strategy.is_chief) == (1, True)
        assert not strategy.cluster_resolver.cluster_spec()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: shoal.MultiWorkerMirroredStrategy(["cpu:0"]), r"Devices go in devices="),
        (lambda: shoal.MultiWorkerMirroredStrategy(None, "ring"), "Pass a shoal.CommunicationOptions"),
        (lambda: shoal.CommunicationOptions(implementation="mpi"), "'auto', 'ring', 'nccl'"),
        (lambda: shoal.CommunicationOptions(-1), "bytes_per_pack=-1"),
        (lambda: join(implementation="nccl"), "NCCL needs a CUDA device"),
        (
            lambda: shoal.MultiWorkerMirroredStrategy(shoal.SimpleClusterResolver({"ps": ["localhost:1"]}, "ps")),
            "This task is ps 0",
        ),
    ],
)
def test_bad_options(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_uneven_hosts_and_buckets_that_overlap_the_backward_pass():
    def task():
        hosts.host_identity = lambda: "odd" if rank() % 2 else "even"
        strategy = join(bytes_per_pack=2000)
        torch.manual_seed(0)
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        train(strategy, training_step(model, optimizer), batches() * 2)

        def sent_before_the_end(batch):
            optimizer.zero_grad()
            hidden, seen = model[0](batch[0]), []
            hidden.register_hook(lambda _: seen.append(model[2].weight.grad is None))
            model[1:](hidden).mean().backward()
            return seen[0]

        (batch,) = strategy.distribute_dataset(batches([6]))
        return model.state_dict(), [
            strategy.local_results(strategy.run(sent_before_the_end, [batch])) for _ in range(3)
        ]

    for state, sent in on_tasks(task, 3):
        assert_same(state, plain_training(batches() * 2))
        assert sent == [(False,), (False,), (True,)]


def test_every_task_trains_the_chiefs_model():
    def task():
        torch.manual_seed(rank())
        model = mlp()
        strategy, optimizer = join(), torch.optim.Adam(model.parameters())
        step, data = training_step(model, optimizer), batches()
        train(strategy, step, data[:2])
        if not strategy.is_chief:
            model[2].weight.data.normal_()
            optimizer.state[model[2].weight]["exp_avg"].zero_()
        train(strategy, step, data[2:])
        return model.state_dict()

    for state in on_tasks(task):
        assert_same(state, plain_training(batches()))


def test_tasks_on_one_host_each_change_shared_state_once():
    def script(strategy):
        torch.manual_seed(0)
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        for batch in batches():
            train(strategy, training_step(model, optimizer), [batch])
            optimizer.state[model[2].weight]["exp_avg"].mul_(0.5)
        train(strategy, training_step(model, optimizer), batches())
        strategy.close()
        optimizer.step()
        return model.state_dict(), optimizer.state_dict()["state"]

    for result in on_tasks(lambda: script(join())):
        assert_same(result, script(shoal.OneDeviceStrategy("cpu")))


def test_disagreements_are_errors_on_every_task():
    def task():
        strategy, outputs = join(), []
        log = [[], {}] if strategy.is_chief else None  # The chief alone has objects, which shifts its handles.
        model, count = nn.Linear(1, 1 + rank()), [0]

        def count_alike():
            count[0] += 1
            return log is None

        strategy.run(count_alike)
        with pytest.raises(shoal.MismatchError, match=r"changed `outputs.*` differently"):
            strategy.run(lambda: outputs.append(torch.rand(())))
        with pytest.raises(shoal.MismatchError, match=r"the chief has \w+ \(torch.float32, \(1,.* task 1 has"):
            strategy.run(lambda: model)
        heads = nn.ModuleDict({name: nn.Linear(1, 1) for name in ("ab", "ba")[rank()]})  # As from a set of strings.
        with pytest.raises(shoal.MismatchError, match=r"the chief has (a\.\w+ .* has b|b\.\w+ .* has a)"):
            strategy.run(lambda: heads)
        with pytest.raises(shoal.MismatchError, match=r"worker 0 reached strategy.reduce.*\n.*worker 1 reached .*run"):
            strategy.reduce("sum", 1) if strategy.is_chief else strategy.run(print)
        return strategy.reduce("sum", count[0])

    assert on_tasks(task) == [2, 2]


@either_way
def test_exception_reaches_tasks_that_are_busy(apart):
    def step():
        if shoal.get_replica_context().replica_id_in_sync_group == 1:
            raise KeyError("only here")
        threading.Event().wait()

    def task():
        strategy = join(apart=apart)
        with pytest.raises(KeyError, match="only here") as caught:
            strategy.run(step)
        assert "Raised on replica 1" in "".join(caught.value.__notes__)
        with pytest.raises(ZeroDivisionError):
            strategy.run(lambda: shoal.get_replica_context().merge_call(lambda s: s.reduce("sum", 1 // (rank() - 2))))
        return strategy.reduce("sum", 1)

    assert on_tasks(task, 3) == [3, 3, 3]


def test_interruption_as_buckets_begin_is_no_hang():
    def task():
        strategy, model = join(apart=True, bytes_per_pack=2000), mlp()
        step, meet = training_step(model, torch.optim.SGD(model.parameters())), Group.meet
        train(strategy, step, batches([4] * 3))

        def interrupted(group, call, *args):
            if call.startswith("the start of backward") and rank():
                signal.raise_signal(signal.SIGINT)
            return meet(group, call, *args)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setattr(Group, "meet", interrupted)
            train(strategy, step, batches([4]))
        return train(strategy, step, batches([4]))

    first, second = on_tasks(task)
    assert first == second


def lost_in_training(apart, workers=0):
    strategy, model = join(apart=apart), mlp()
    held = iter(DataLoader(range(9), num_workers=workers))  # A forked child inherits the task's connections.

    def step(batch):
        loss = loss_of(model, batch)
        point("backward")
        loss.backward()

    with pytest.raises(shoal.UnavailableError) as caught:
        train(strategy, step, batches())
    return str(caught.value), len(held)


@either_way
@pytest.mark.parametrize("victim", ["worker 0", "worker 2"])
def test_dead_task_is_named_by_all(apart, victim):
    env = {"SHOAL_HEARTBEAT_TIMEOUT": "1000"}
    with MultiProcessRunner(lost_in_training, {"worker": 3}, args=(apart, 1), env=env) as runner:
        runner.wait_for("backward", victim)
        os.kill(runner.pid(victim), signal.SIGKILL)
        said = [outcome.value[0] for task, outcome in runner.wait().items() if task != victim]
        assert [message.partition(",")[0] for message in said] == [f"{victim} has died"] * 2


@either_way
def test_frozen_task_is_lost(apart):
    with MultiProcessRunner(
        lost_in_training, {"worker": 2}, args=(apart,), env={"SHOAL_HEARTBEAT_TIMEOUT": "2"}
    ) as runner:
        runner.freeze("worker 1", at="backward")
        assert "worker 1 has died, or been frozen" in runner.join("worker 0")["worker 0"][0]


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


def test_task_that_holds_the_gil_is_waited_for():
    def task():
        strategy = join()
        strategy.run(lambda: shoal.get_replica_context().replica_id_in_sync_group and hold_the_gil(4))
        return strategy.reduce("sum", 1)

    assert on_tasks(task, SHOAL_HEARTBEAT_TIMEOUT="2") == [2, 2]


def test_timeout_of_a_collective():
    def task():
        strategy = join(timeout_seconds=None if rank() else 0.2)
        with pytest.raises(shoal.UnavailableError, match=r"worker 0 has stopped: .* timeout_seconds=0.2"):
            strategy.run(lambda: shoal.get_replica_context().replica_id_in_sync_group and threading.Event().wait())

    assert on_tasks(task) == [None, None]


def test_script_that_fails_or_ends_early_stops_the_others():
    def task(fails):
        with join() as strategy:
            if strategy.is_chief:
                return 1 / (not fails)
            with pytest.raises((shoal.UnavailableError, shoal.MismatchError)) as caught:
                strategy.run(print)
            return str(caught.value)

    assert "worker 0 reached the end of the script" in on_tasks(task, 2, False)[1]
    with MultiProcessRunner(task, {"worker": 2}, args=(True,)) as runner:
        assert "worker 0 has stopped: ZeroDivisionError" in runner.wait()["worker 1"].value


def test_absent_task_is_named():
    def task():
        logging.getLogger("shoal").addHandler(logging.StreamHandler(sys.stderr))
        with pytest.raises(shoal.UnavailableError, match=r"for worker 2\. .*SHOAL_STARTUP_TIMEOUT"):
            join()

    with MultiProcessRunner(task, {"worker": 3}, absent=["worker 2"], env={"SHOAL_STARTUP_TIMEOUT": "4"}) as runner:
        runner.join("worker 0", "worker 1")
        assert "worker 0 is waiting for worker 2" in runner.output("worker 0")


def test_task_without_the_key_cannot_join():
    def task():
        return join().reduce("sum", 1)

    with MultiProcessRunner(task, {"worker": 2}, env={"SHOAL_KEY": "k" * 32}, absent=["worker 1"]) as runner:
        runner.start("worker 1", env={"SHOAL_KEY": ""})
        assert "differ in SHOAL_KEY" in str(runner.wait("worker 1")["worker 1"].error)
        runner.restart("worker 1", env={"SHOAL_KEY": "k" * 32})
        assert list(runner.join().values()) == [2, 2]


def test_strategies_can_be_built_again_and_must_be_alike():
    def task():
        first, second = join(), join(apart=True)
        listening = {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"}
        with pytest.raises(shoal.MismatchError, match="Give every task the same options"):
            join(bytes_per_pack=rank())
        return first.reduce("sum", 1), second.gather(torch.tensor([rank()])).tolist(), listening

    assert on_tasks(task) == [(2, [0, 1], {"127.0.0.1"})] * 2


@pytest.mark.parametrize("tasks", [2, 4])
def test_load_on_the_chief_is_as_the_docs_model_it(tasks):
    def task():
        strategy, model = join(apart=True, bytes_per_pack=2000), mlp()
        step, swap, meetings = training_step(model, torch.optim.SGD(model.parameters())), Relay.swap, []
        dataset = iter(strategy.distribute_dataset(batches([8] * 4)))
        for _ in range(4):
            meetings.clear()
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(Relay, "swap", lambda *args: meetings.append(1) or swap(*args))
                strategy.reduce("mean", strategy.run(step, args=(next(dataset),)))
        connections = [each for each in psutil.Process().net_connections() if each.status == "ESTABLISHED"]
        return strategy.reduce("sum", 0) + len(meetings), len(connections)

    meetings, connections = on_tasks(task, tasks)[0]
    assert (meetings, connections) == (9, 7 * (tasks - 1) + 6)


class Examples:
    """Says which task loaded each, with what random draws."""

    def __len__(self):
        return 7

    def __getitem__(self, index):
        return index, rank(), torch.rand(()), random.random(), np.random.rand()


class OwnShuffle:
    def __iter__(self):
        return iter(random.Random(rank()).sample(range(7), 7))


@pytest.mark.parametrize("workers", [0, 1])
def test_each_task_loads_its_own_examples_in_one_order(workers):
    def task():
        strategy = join()

        def epochs(**options):
            dataset = strategy.distribute_dataset(DataLoader(Examples(), 3, num_workers=workers * rank(), **options))
            return [[torch.cat(column) for column in zip(*map(strategy.gather, dataset), strict=True)] for _ in "12"]

        torch.manual_seed(rank())
        return epochs(shuffle=True), epochs(sampler=OwnShuffle())

    torch.manual_seed(0)
    plain = DataLoader(range(7), 3, shuffle=True)
    orders = [torch.cat(list(plain)).tolist() for _ in "12"]
    for shuffled, own in on_tasks(task):
        assert [epoch[0].tolist() for epoch in shuffled] == orders
        assert own[0][0].tolist() == random.Random(0).sample(range(7), 7)
        assert shuffled[0][1].tolist() == [0, 0, 1, 0, 0, 1, 0]
        assert len({draw for epoch in shuffled for column in epoch[2:] for draw in column.tolist()}) == 2 * 3 * 7


class Stream(IterableDataset):
    def __iter__(self):
        return iter(random.Random(rank()).sample(range(6), 6) + [6] * rank())


def test_streams_that_differ_or_end_early():
    def task():
        strategy = join()
        with pytest.warns(UserWarning, match="the tasks read different ones"):
            agreed = [strategy.gather(batch).tolist() for batch in strategy.distribute_dataset(DataLoader(Stream(), 2))]
        results = [agreed]
        for lengths in ((1, 3), (0, 1)):
            own = [torch.full((2,), 1.0 + rank())] * lengths[rank()]
            dataset = strategy.distribute_datasets_from_function(lambda context, own=own: own)
            means = [strategy.reduce("mean", strategy.run(lambda x: x.view(len(x), -1).mean(), [x])) for x in dataset]
            results.append((len(dataset), means))
        return results

    order = random.Random(0).sample(range(6), 6)
    assert on_tasks(task) == [[[order[:2], order[2:4], order[4:], [6]], (3, [1.5, 2, 2]), (1, [2])]] * 2


def test_distributed_sampler_is_refused():
    loader = DataLoader(range(4), sampler=DistributedSampler(range(4), 2, 0))
    with pytest.raises(ValueError, match="Remove the sampler"):
        shoal.get_strategy().distribute_dataset(loader)
