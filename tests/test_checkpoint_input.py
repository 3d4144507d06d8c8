"""A restored dataset yields the very batches that the saved one went on to yield."""

import itertools
import random

import numpy as np
import psutil
import pytest
import torch
from plain import assert_same
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler

import shoal
from shoal.testing import MultiProcessRunner, point

EPOCHS = 3


class Augmented(Dataset):
    def __init__(self, has_generator=False):
        self.loaded, self.generator = 0, np.random.default_rng(1) if has_generator else None

    def __len__(self):
        return 14

    def __getitem__(self, index):
        self.loaded += 1
        own = self.generator.random() if self.generator else 0
        return torch.tensor([index, torch.rand(()), random.random(), np.random.rand(), own])


class Shuffled(IterableDataset):
    def __iter__(self):
        left = list(range(7))
        while left:
            yield torch.tensor([left.pop(random.randrange(len(left))), torch.rand(())])


def shuffled(**options):
    return DataLoader(Augmented(), batch_size=4, shuffle=True, **options)


SOURCES = {
    "augmented": shuffled,
    "workers": lambda: shuffled(num_workers=1),
    "persistent workers": lambda: shuffled(num_workers=1, persistent_workers=True),
    "the loader's generator": lambda: shuffled(generator=torch.Generator().manual_seed(3)),
    "the dataset's generator": lambda: DataLoader(Augmented(has_generator=True), batch_size=4, shuffle=True),
    "weighted": lambda: DataLoader(Augmented(), batch_size=4, sampler=WeightedRandomSampler([1.0] * 14, 14)),
    "stream": lambda: DataLoader(Shuffled(), batch_size=2),
    "stream with workers": lambda: DataLoader(Shuffled(), batch_size=2, num_workers=1),
    "list": lambda: list(torch.arange(14.0).split(4)),
}


def check_resumes(strategy, source, from_function, where):
    def run():
        if from_function:
            data = strategy.distribute_datasets_from_function(lambda _: SOURCES[source]())
        else:
            data = strategy.distribute_dataset(SOURCES[source]())
        seen, progress = [], {"epoch": 0}
        checkpoint = shoal.Checkpoint(strategy, where, None, data=data, seen=seen, progress=progress)
        yield checkpoint
        while progress["epoch"] < EPOCHS:
            for batch in data:
                seen.append(strategy.gather(batch))
                yield seen
            progress["epoch"] += 1
            yield seen

    checkpoint = next(moments := run())
    for moment, expected in enumerate(moments):  # noqa: B007
        if moment in (resumed_at := (1, 3, 4, 6)):  # The middle of an epoch, its last batch, and its end.
            checkpoint.save(moment)
    for moment in resumed_at:
        next(moments := run()).restore(moment)
        *_, seen = moments
        assert_same(seen, expected, rtol=0, atol=0)


@pytest.mark.parametrize("source", SOURCES)
def test_on_one_task(two, source, tmp_path):
    check_resumes(two, source, False, tmp_path)


@pytest.mark.parametrize("source", ["augmented", "stream"])
def test_from_a_function(two, source, tmp_path):
    check_resumes(two, source, True, tmp_path)


@pytest.mark.parametrize("sources", [["augmented"], pytest.param(list(SOURCES), marks=pytest.mark.slow)])
def test_on_two_tasks(sources, tmp_path):
    def task():
        strategy = shoal.MultiWorkerMirroredStrategy(devices=["cpu"])
        for source, from_function in itertools.product(sources, (False, True)):
            print(source, from_function)
            check_resumes(strategy, source, from_function, tmp_path / f"{source} {from_function}")

    MultiProcessRunner(task, {"worker": 2}).run()


def test_skipped_examples_are_not_loaded(two, tmp_path):
    data = two.distribute_dataset(shuffled())
    list(itertools.islice(data, 3))
    shoal.Checkpoint(two, tmp_path, data=data).save(3)
    data = two.distribute_dataset(loader := shuffled())
    shoal.Checkpoint(two, tmp_path, data=data).restore()
    assert (len(list(data)), loader.dataset.loaded) == (1, 2)


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_workers_outlive_a_warning_and_not_their_client(ending):
    def task():
        loader = DataLoader(range(100), num_workers=2, persistent_workers=True)
        task.batches = iter(shoal.get_strategy().distribute_dataset(loader))
        list(itertools.islice(task.batches, 2))
        point("loading")
        assert len(list(itertools.islice(task.batches, 20))) == 20
        point("end")

    with MultiProcessRunner(task, {"worker": 1}) as runner:
        runner.wait_for("loading")
        workers = psutil.Process(runner.pid("worker 0")).children()
        assert len(workers) == 2
        for worker in workers:
            worker.terminate()
        if ending == "kill":
            runner.kill("worker 0", at="end")
        runner.join()
        assert not psutil.wait_procs(workers, timeout=60)[1]
