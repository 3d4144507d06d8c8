"""The combinations and the lists that have names. Most of the names are tf.distribute's."""

import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import shoal
from shoal.parameter_server.layout import PartitionFunction
from shoal.testing.combination import Combination

graph_and_eager_modes = ["compile", "eager"]

DEFAULT_PARTITIONER = shoal.MinSizePartitioner(min_shard_bytes=25, max_shards=2)
"""It splits all but the very smallest tensors, so that a test's small model is sharded too."""


def parameter_server_strategy_fn(
    name: str,
    num_workers: int,
    num_ps: int,
    required_gpus: int = 0,
    variable_partitioner: PartitionFunction | None = DEFAULT_PARTITIONER,
) -> Combination:
    """A combination whose test runs on the chief, while the workers and the servers serve it."""
    if min(num_workers, num_ps) < 1:
        raise ValueError(f"{name} has {num_workers} workers and {num_ps} servers. Give it at least one of each.")
    build = partial(shoal.ParameterServerStrategy, None, variable_partitioner)
    return Combination(
        name,
        build,
        required_gpus=required_gpus,
        cluster={"chief": 1, "worker": num_workers, "ps": num_ps},
        runs_on=["chief 0"],
        serve=build,
        # A worker takes a GPU if it sees one. With a key of its own, a pool makes no file in the user's home.
        env={"SHOAL_KEY": secrets.token_hex(32), **({} if required_gpus else {"CUDA_VISIBLE_DEVICES": ""})},
        finish=lambda strategy: shoal.ClusterCoordinator(strategy).join(),
    )


def set_virtual_cpus_to_at_least(count: int) -> list[str]:
    """The names of so many CPU devices. They need no setting up, since each CPU replica is a process."""
    if count < 1:
        raise ValueError(f"{count!r} CPUs were asked for, and a strategy needs at least 1.")
    return [f"cpu:{index}" for index in range(count)]


_ONE_CPU, _TWO_CPUS = ["cpu:0"], ["cpu:0", "cpu:1"]
_ONE_GPU, _TWO_GPUS, _GPU_AND_CPU = ["gpu:0"], ["gpu:0", "gpu:1"], ["gpu:0", "cpu:0"]
_ON_WORKER_1 = {"cluster": {"worker": 2}, "runs_on": ["worker 1"]}
_TWO_TASKS, _FOUR_TASKS = {"chief": 1, "worker": 1}, {"chief": 1, "worker": 3}


def _on(name: str, devices: Sequence[str], build: Callable[[Any], Any], **options: Any) -> Combination:
    options.setdefault("required_gpus", sum(device.startswith("gpu") for device in devices))
    return Combination(name, lambda: build(devices), **options)


def _one_device(devices: Sequence[str]) -> Any:
    return shoal.OneDeviceStrategy(*devices)


def _mirrored(devices: Sequence[str]) -> Any:
    return shoal.MirroredStrategy(devices)


def _mirrored_on_nccl(devices: Sequence[str]) -> Any:
    return shoal.MirroredStrategy(devices, shoal.NcclAllReduce())


def _central(devices: Sequence[str]) -> Any:
    return shoal.CentralStorageStrategy(devices)


def _mesh(name: str, **sizes: int) -> Combination:
    return Combination(name, lambda: shoal.MeshStrategy(mesh=sizes, device="cpu"))


def _multi_worker(devices: Sequence[str]) -> Any:
    return shoal.MultiWorkerMirroredStrategy(devices=devices)


def _multi_worker_on_own_gpus(devices: Sequence[str], implementation: str = "auto") -> Any:
    """Each task takes as many GPUs as are named, after those of the tasks before it."""
    first = len(devices) * (shoal.TFConfigClusterResolver().task_type != "chief")
    own = [f"gpu:{first + index}" for index in range(len(devices))]
    options = shoal.CommunicationOptions(implementation=implementation)
    return shoal.MultiWorkerMirroredStrategy(None, options, devices=own)


_PARAMETER_SERVERS = [
    parameter_server_strategy_fn(f"parameter_server_strategy_{workers}worker_2ps_{device}", workers, 2, gpus)
    for workers in (3, 1)
    for device, gpus in (("cpu", 0), ("1gpu", 1))
]


def _lacks_tpu() -> str | None:
    from shoal.runtime.tpu import missing

    return missing()


def _on_tpu(name: str, cores: int | None = None, mesh: dict[str, int] | None = None) -> Combination:
    """In a task of its own, since a process can join a slice only once."""
    return Combination(name, lambda: shoal.TPUStrategy(cores, mesh=mesh), lacks=_lacks_tpu, cluster={"worker": 1})


NAMED = {
    one.name: one
    for one in [
        Combination("default_strategy", lambda: shoal.get_strategy()),
        _on("one_device_strategy", _ONE_CPU, _one_device),
        _on("one_device_strategy_gpu", _ONE_GPU, _one_device),
        _on("one_device_strategy_on_worker_1", _ONE_CPU, _one_device, **_ON_WORKER_1),
        _on("one_device_strategy_gpu_on_worker_1", _ONE_GPU, _one_device, **_ON_WORKER_1),
        _on("mirrored_strategy_with_one_cpu", _ONE_CPU, _mirrored),
        _on("mirrored_strategy_with_one_gpu", _ONE_GPU, _mirrored),
        _on("mirrored_strategy_with_two_cpus", _TWO_CPUS, _mirrored),
        _on("mirrored_strategy_with_cpu_1_and_2", ["cpu:1", "cpu:2"], _mirrored),
        _on("mirrored_strategy_with_two_gpus", _TWO_GPUS, _mirrored),
        _on("mirrored_strategy_with_two_gpus_no_merge_call", _TWO_GPUS, _mirrored_on_nccl),
        _on("mirrored_strategy_with_gpu_and_cpu", _GPU_AND_CPU, _mirrored),
        _on("central_storage_strategy_with_two_cpus", _TWO_CPUS, _central),
        _on("central_storage_strategy_with_two_gpus", _TWO_GPUS, _central),
        _on("central_storage_strategy_with_gpu_and_cpu", _GPU_AND_CPU, _central),
        _on("multi_worker_mirrored_2x1_cpu", _ONE_CPU, _multi_worker, cluster=_TWO_TASKS),
        _on("multi_worker_mirrored_2x2_cpu", _TWO_CPUS, _multi_worker, cluster=_TWO_TASKS),
        _on("multi_worker_mirrored_4x1_cpu", _ONE_CPU, _multi_worker, cluster=_FOUR_TASKS),
        _on("multi_worker_mirrored_2x1_gpu", _ONE_GPU, _multi_worker, cluster=_TWO_TASKS),
        _on("multi_worker_mirrored_2x2_gpu", _TWO_GPUS, _multi_worker, cluster=_TWO_TASKS),
        _on(
            "multi_worker_mirrored_2x1_gpu_noshare",
            _ONE_GPU,
            _multi_worker_on_own_gpus,
            cluster=_TWO_TASKS,
            required_gpus=2,
        ),
        _on(
            "multi_worker_mirrored_2x2_gpu_no_merge_call",
            _TWO_GPUS,
            partial(_multi_worker_on_own_gpus, implementation="nccl"),
            cluster=_TWO_TASKS,
            required_gpus=4,
        ),
        *_PARAMETER_SERVERS,
        _mesh("mesh_strategy_batch_2_cpu", batch=2),
        _mesh("mesh_strategy_shard_2_cpu", shard=2),
        _mesh("mesh_strategy_model_2_cpu", model=2),
        _mesh("mesh_strategy_2x2_cpu", shard=2, model=2),
        *(_on_tpu(f"tpu_strategy{variant}", 2) for variant in ("", "_one_step", "_packed_var")),
        *(_on_tpu(f"tpu_strategy{variant}_one_core", 1) for variant in ("", "_one_step")),
        _on_tpu("tpu_strategy_spmd", mesh={"batch": -1, "model": 2}),
        _on_tpu("cloud_tpu_strategy"),
    ]
}

_TPUS = ["tpu_strategy"]
_TWO_LOCAL_REPLICAS = [
    "mirrored_strategy_with_two_cpus",
    "mirrored_strategy_with_gpu_and_cpu",
    "mirrored_strategy_with_two_gpus",
    "central_storage_strategy_with_two_cpus",
    "central_storage_strategy_with_gpu_and_cpu",
    "mesh_strategy_shard_2_cpu",
]
_TWO_BY_ONE = ["multi_worker_mirrored_2x1_cpu", "multi_worker_mirrored_2x1_gpu"]
_MULTI_WORKER = [*_TWO_BY_ONE, "multi_worker_mirrored_2x2_gpu"]
_MINUS_DEFAULT_AND_TPU = [
    "one_device_strategy",
    "one_device_strategy_gpu",
    *_TWO_LOCAL_REPLICAS,
    *_MULTI_WORKER,
    "parameter_server_strategy_3worker_2ps_cpu",
    "parameter_server_strategy_3worker_2ps_1gpu",
]

LISTS = {
    name: [NAMED[member] for member in members]
    for name, members in {
        "strategies_minus_default_and_tpu": _MINUS_DEFAULT_AND_TPU,
        "strategies_minus_tpu": ["default_strategy", *_MINUS_DEFAULT_AND_TPU],
        "tpu_strategies": _TPUS,
        "all_strategies_minus_default": [*_MINUS_DEFAULT_AND_TPU, *_TPUS],
        "all_strategies": ["default_strategy", *_MINUS_DEFAULT_AND_TPU, *_TPUS],
        "multidevice_strategies": [*_TWO_LOCAL_REPLICAS, *_TPUS],
        "two_replica_strategies": [*_TWO_LOCAL_REPLICAS, *_TWO_BY_ONE, *_TPUS],
        "four_replica_strategies": [f"multi_worker_mirrored_{shape}" for shape in ("2x2_cpu", "2x2_gpu", "4x1_cpu")],
        "multiworker_strategies": _MULTI_WORKER,
        "mesh_strategies": [name for name in NAMED if name.startswith("mesh_")],
    }.items()
}
