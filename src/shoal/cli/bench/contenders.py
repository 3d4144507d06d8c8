"""The program of a contender's process. It answers the lines of JSON that it reads with lines of JSON."""

import gc
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import psutil
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from shoal import torch_internals
from shoal.autoload import register_backend
from shoal.cli.bench.frameworks import FRAMEWORKS, TUNED_DDP
from shoal.cli.bench.workloads import MANY_MODULES, WORKLOADS, Batch, Workload, loss_of, mlp, training_step
from shoal.cli.transformer import Transformer
from shoal.mesh.plans import blocks_of
from shoal.runtime.tuning import Heap, threads_per_replica
from shoal.strategies.base import Strategy
from shoal.strategies.default import get_replica_context
from shoal.strategies.mesh import MeshStrategy
from shoal.strategies.mirrored import MirroredStrategy
from shoal.strategies.multi_worker import MultiWorkerMirroredStrategy

REPLICAS = TASKS = 2
MULTI_WORKER = "shoal multi-worker"
MESH = "shoal mesh"
DDP_ON_SHOAL = "tuned DDP on the shoal backend"
LARGE = Workload(lambda: Transformer(8192, 32, 768, 12), WORKLOADS["lm"].batch)
"""A model of 98 million parameters."""

_STRATEGIES: dict[str, Callable[[int], Strategy]] = {
    "shoal": lambda replicas: MirroredStrategy([f"cpu:{index}" for index in range(replicas)]),
    MULTI_WORKER: lambda replicas: MultiWorkerMirroredStrategy(devices=[f"cpu:{i}" for i in range(replicas // TASKS)]),
    MESH: lambda replicas: MeshStrategy(mesh={"shard": replicas}, device="cpu"),
}


def seconds_per_call(fn: Callable[[], object], calls: int) -> float:
    """The mean time of `fn()`."""
    began = time.perf_counter()
    for _ in range(calls):
        fn()
    return (time.perf_counter() - began) / calls


class Contender:
    """Its public methods are the requests that it takes."""

    def __init__(self, name: str, rank: int, rendezvous: str, replicas: int) -> None:
        self._name, self._rank, self._replicas = name, rank, replicas
        self._strategy: Strategy
        self._step: Callable[[], object]
        torch_internals.import_compiler()
        if name in _STRATEGIES:
            self._strategy = _STRATEGIES[name](replicas)
            self._strategy.run(gc.isenabled)
        elif name != "one process":
            torch.set_num_threads(threads_per_replica(replicas))
            register_backend()
            backend = "shoal" if name == DDP_ON_SHOAL else "gloo"
            dist.init_process_group(backend, init_method=f"file://{rendezvous}", rank=rank, world_size=replicas)

    def load(self, workload: str) -> None:
        self._model, batches = WORKLOADS.get(workload, MANY_MODULES).seeded()
        if self._name == MESH:
            self._strategy.shard(self._model)
        self._step = self._shoal_step(batches) if self._name in _STRATEGIES else self._peer_step(batches)

    def load_large(self, path: str) -> None:
        """Builds the large model with no memory, and fills it from a file. Plain PyTorch gets no allocator settings."""
        torch.manual_seed(0)
        batches = [LARGE.batch()]
        with torch.device("meta"):
            self._model = LARGE.model()
        if self._name == MESH:
            self._strategy.load_weights(self._model, path)
            self._step = self._shoal_step(batches)
        else:
            self._model.load_state_dict(load_file(path), assign=True)
            step = training_step(self._model, torch.optim.Adam(self._model.parameters(), fused=True))
            self._step = lambda: step(batches[0]).item()

    def next_loss(self) -> object:
        """Takes one step."""
        return self._step()

    def train(self, steps: int) -> float:
        """The seconds that a step takes."""
        if dist.is_initialized():
            dist.barrier()
        elif self._name == MULTI_WORKER:
            self._strategy.run(gc.isenabled)
        return seconds_per_call(self._step, steps)

    def weights(self) -> list[float]:
        """An even sample of each parameter."""
        state = self._strategy.state_dict(self._model) if self._name == MESH else self._model.state_dict()
        whole = (weight.full_tensor() if isinstance(weight, DTensor) else weight for weight in state.values())
        return torch.cat([weight.flatten()[:: weight.numel() // 5000 + 1] for weight in whole]).tolist()

    def all_reduce(self, size: int, calls: int) -> float:
        """The seconds that a sum of `size` bytes takes. Gloo's is in place, while Shoal's makes a new tensor."""
        if self._name != "shoal":
            tensor = torch.zeros(size // 4)
            dist.all_reduce(tensor)
            return seconds_per_call(lambda: dist.all_reduce(tensor), calls)
        return float(self._strategy.reduce("mean", self._strategy.run(_time_all_reduce, args=(size, calls))))

    def call(self, calls: int, *, refers_to_model: bool) -> float:
        """The seconds that a `run` takes when it does nothing."""
        model = self._model if refers_to_model else None
        step = (lambda: model and None) if refers_to_model else (lambda: None)
        self._strategy.run(step)
        return seconds_per_call(lambda: self._strategy.run(step), calls)

    def fresh_calls(self, calls: int) -> int:
        """The bytes in use after calls that each have a new function and a new tensor."""
        for _ in range(calls):
            self._strategy.run(_summing(torch.ones(1000)))
        return memory_of([psutil.Process()])

    def fresh_models(self, models: int) -> int:
        """The bytes in use after building, training and dropping models of 8 MB."""
        for _ in range(models):
            self._model = mlp(1024, 1024, 1024, 10)
            self._shoal_step([WORKLOADS["wide"].batch()])()
        return memory_of([psutil.Process()])

    def _shoal_step(self, batches: list[Batch]) -> Callable[[], object]:
        strategy, model = self._strategy, self._model
        optimizer = torch.optim.Adam(model.parameters())
        distributed = iter(strategy.distribute_dataset(itertools.cycle(batches)))
        step = training_step(model, optimizer)
        return lambda: strategy.reduce("mean", strategy.run(step, args=(next(distributed),))).item()

    def _peer_step(self, batches: list[Batch]) -> Callable[[], object]:
        name, model = self._name, self._model
        is_tuned = name != "default DDP"
        if "DDP" in name:
            model = DistributedDataParallel(model, **TUNED_DDP if is_tuned else {})
        elif name == "FSDP2":
            mesh = init_device_mesh("cpu", (self._replicas,))
            for block in blocks_of(model):  # Those that Shoal wraps.
                fully_shard(model.get_submodule(block), mesh=mesh)
        optimizer: torch.optim.Optimizer = torch.optim.Adam(model.parameters(), fused=is_tuned or None)
        backward: Callable[[torch.Tensor], object] = torch.Tensor.backward
        if name in FRAMEWORKS:
            model, optimizer, backward = FRAMEWORKS[name].prepare(model, optimizer)
        if name != "one process":
            batches = [(x.chunk(self._replicas)[self._rank], y.chunk(self._replicas)[self._rank]) for x, y in batches]
        heap, stream = Heap(), itertools.cycle(batches)

        def step() -> float:
            if is_tuned:  # It gets the allocator's settings that Shoal gives itself.
                heap.begin_step()
            optimizer.zero_grad()
            loss = loss_of(model, next(stream))
            backward(loss)
            if name != "floor":
                optimizer.step()
            if is_tuned:
                heap.end_step()
            return loss.item()

        return step


def memory_of(processes: Iterable[psutil.Process]) -> int:
    """The bytes that some processes and their children use, with shared pages counted once where Linux can tell."""
    family = [member for process in processes for member in (process, *process.children())]
    return sum(getattr(usage := member.memory_full_info(), "pss", usage.uss) for member in family)


def _time_all_reduce(size: int, calls: int) -> float:
    replica: Any = get_replica_context()
    tensor = torch.zeros(size // 4)
    seconds_per_call(lambda: replica.all_reduce("sum", tensor), 5)
    return seconds_per_call(lambda: replica.all_reduce("sum", tensor), calls)


def _summing(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    return lambda: tensor.sum()


def main() -> None:
    """Serves requests until its input ends."""
    contender = Contender(*json.loads(sys.argv[1]))
    print("null", flush=True)
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(contender, method)(**arguments)), flush=True)
