"""The one script that every launcher runs: `cluster_script.py FOLDER [ACTION]`. Each task leaves its results there."""

import os
import signal
import sys
from pathlib import Path

import torch
from plain import Plain, assert_same, batches, mlp, train, training_step

import shoal


def results_of(strategy, between=lambda: None):
    torch.manual_seed(0)
    model = mlp()
    step = training_step(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
    losses = train(strategy, step, batches())
    between()
    return [losses + train(strategy, step, batches()), model.state_dict()]


def command(folder, *action):
    return [__file__, str(folder), *action]


def assert_like_plain_pytorch(folder, workers):
    """Returns the class of the resolver that the tasks chose."""
    saved = [torch.load(folder / f"{rank}.pt") for rank in range(workers)]
    for _, replicas, results in saved:
        assert replicas == workers
        assert_same(results, results_of(Plain()))
    [resolver] = {resolver for resolver, *_ in saved}
    return resolver


def main(folder, action=None):
    strategy = shoal.MultiWorkerMirroredStrategy(devices=["cpu:0"])
    rank = strategy.cluster_resolver.task().id_in_cluster

    def between():
        if action == "die once" and rank == 1 and not (folder / "died").exists():
            (folder / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if action == "pause":
            print("halfway", flush=True)
            input()

    results = results_of(strategy, between)
    torch.save(
        [type(strategy.cluster_resolver).__name__, strategy.num_replicas_in_sync, results], folder / f"{rank}.pt"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
