"""Cases recorded from TensorFlow. Where one records a wart, the right result is given here."""

import collections
import json
import math
from pathlib import Path

import pytest
import torch
from plain import on_each
from setups import CENTRAL_2, MIRRORED_1, MIRRORED_2, MIRRORED_3, ONE_DEVICE

import shoal
from shoal.strategies.factory import recipe_for


def cases(name, keep=lambda case: True, *, strategy=None):
    """`strategy(case)` is the combination that a case was recorded on."""
    recorded = json.loads((Path(__file__).parent / "conformance" / f"{name}.json").read_text())["cases"]
    kept = {str(number): case for number, case in enumerate(recorded) if keep(case)}
    if strategy is None:
        return pytest.mark.parametrize("case", list(kept.values()), ids=list(kept))
    return pytest.mark.parametrize(("strategy", "case"), [(strategy(c), c) for c in kept.values()], ids=list(kept))


def mirrored(case):
    return [MIRRORED_1, MIRRORED_2, MIRRORED_3][(case.get("replicas") or len(case["values"])) - 1]


def named_in(case):
    return {"mirrored": mirrored(case), "central_storage": CENTRAL_2, "one_device": ONE_DEVICE}[case["strategy"]]


def tensor(value, dtype, shape):
    def with_nan(item):
        return [with_nan(part) for part in item] if isinstance(item, list) else math.nan if item is None else item

    return torch.tensor(with_nan(value), dtype=getattr(torch, dtype)).reshape(shape)


def distributed(strategy, case):
    parts = [tensor(value, case["dtype"], shape) for value, shape in zip(case["values"], case["shapes"], strict=True)]
    return strategy.distribute_values_from_function(lambda context: parts[context.replica_id_in_sync_group])


def check(case, compute):
    if "error" in case:
        with pytest.raises(ValueError, match=r"shape"):
            compute()
    else:
        torch.testing.assert_close(compute(), tensor(**case["result"]), rtol=1e-6, atol=0, equal_nan=True)


@cases("reduce", strategy=mirrored)
def test_reduce(strategy, case):
    if case["op"] == "mean" and case.get("result", {}).get("dtype") == "int32":  # Wart: only on one replica.
        case = {**case, "result": {**case["result"], "dtype": "float64"}}
    value = strategy.run(lambda part: part, args=(distributed(strategy, case),))
    check(case, lambda: strategy.reduce(case["op"], value, case["axis"]))


@cases("gather", strategy=mirrored)
def test_gather(strategy, case):
    if case["shapes"] == [[]]:  # Wart: a scalar could be gathered on one replica only.
        case = {**case, "error": "rank-0 values cannot be gathered"}
    value = distributed(strategy, case)
    check(case, lambda: strategy.gather(value, case["axis"]))
    check(case, lambda: on_each(strategy, lambda v: shoal.get_replica_context().all_gather(v, case["axis"]), value)[-1])


@cases("batches", strategy=mirrored)
def test_batches(strategy, case):
    loader = torch.utils.data.DataLoader(range(case["size"]), case["global_batch"], drop_last=case["drop_remainder"])
    dataset = strategy.distribute_dataset(loader)
    steps = [[piece.tolist() for piece in on_each(strategy, lambda piece: piece, batch)] for batch in dataset]
    assert len(dataset) == len(case["result"])
    for pieces, recorded in zip(steps, case["result"], strict=True):
        if max(map(len, recorded)) - min(map(len, recorded)) > 1:  # Wart: pieces of the rounded-up share.
            ids = torch.tensor([example for piece in recorded for example in piece])
            recorded = [piece.tolist() for piece in ids.tensor_split(case["replicas"])]
        assert pieces == recorded


def decode(value, leaves):
    if not isinstance(value, dict):
        return value and leaves.setdefault(value, object())
    ((kind, content),) = value.items()
    if isinstance(content, list):
        return {"list": list, "tuple": tuple, "per_replica": Wrapped}[kind](decode(item, leaves) for item in content)
    items = {key: decode(item, leaves) for key, item in content.items()}
    return (
        Pair(**items) if kind == "namedtuple" else {"dict": dict, "ordereddict": collections.OrderedDict}[kind](items)
    )


Pair = collections.namedtuple("Pair", "x y")


class Wrapped(list):
    pass


def shape_of(value):
    if isinstance(value, shoal.PerReplica):
        value = Wrapped(value.values)
    if isinstance(value, dict):
        return type(value), [(key, shape_of(item)) for key, item in value.items()]
    return (type(value), [shape_of(item) for item in value]) if isinstance(value, list | tuple) else value


@cases("regroup")
def test_regroup(case):
    leaves = {}
    values = [decode(value, leaves) for value in case["values"]]
    # Wart: a leaf against a container failed in one order only.
    if "error" in case or case["values"] == ["a", {"list": ["b"]}]:
        with pytest.raises(ValueError, match=r"replica 0 has .* and replica \d has"):
            shoal.regroup(values, always_wrap=case["always_wrap"])
    else:
        regrouped = shoal.regroup(values, always_wrap=case["always_wrap"])
        assert shape_of(regrouped) == shape_of(decode(case["result"], leaves))
        assert [shoal.select_replica(rank, regrouped) for rank in range(len(values))] == values


def right_outcome(case):
    """What Shoal gives for a variable's case."""
    kind = case["synchronization"], case["aggregation"], case["context"]
    differs = len(case["args"]) > 1
    if differs and (kind == ("on_write", "none", "replica") or case["context"] == "cross_replica"):
        return None  # Wart: the copies drifted apart.
    if case.get("error") == "cannot sum a value that is not per-replica":  # Wart.
        return {"components": [16.0, 16.0], "read": 16.0, "read_dtype": "float32"}
    if kind == ("on_read", "sum", "cross_replica") and case["op"] == "assign":  # Wart: it truncated.
        components = {7: [3, 2, 2], -7: [-4, -3]}[case["args"][0]]
        return {"components": components, "read": case["args"][0], "read_dtype": "int32"}
    return case.get("result")


@cases("variables", strategy=named_in)
def test_variables(strategy, case):
    dtype, expected = getattr(torch, case["dtype"]), right_outcome(case)
    made = []

    def create_and_update():
        options = {name: case[name] for name in ("synchronization", "aggregation")}
        variable = shoal.Variable(case["initial"], dtype=dtype, name="counter", **options)
        made.append(variable)
        parts = [torch.tensor(arg, dtype=dtype) for arg in case["args"]]
        argument = shoal.PerReplica(parts) if len(parts) > 1 else next(iter(parts), None)
        if case["context"] == "replica":
            strategy.run(getattr(variable, case["op"]), args=(argument,))
        elif case["context"] == "cross_replica":
            getattr(variable, case["op"])(argument)
        return variable

    with strategy.scope():
        if expected is None:
            with pytest.raises((ValueError, shoal.MismatchError), match="counter"):
                create_and_update()
            for variable in made:
                assert all(copy.tolist() == case["initial"] for copy in strategy.local_results(variable))
            return
        variable = create_and_update()
    components = torch.tensor(expected["components"], dtype=dtype)
    torch.testing.assert_close(torch.stack(strategy.local_results(variable)), components)
    on_replicas = torch.stack(on_each(strategy, lambda: variable.read_value()))
    torch.testing.assert_close(on_replicas, components.expand_as(on_replicas))
    if expected["read"] is None:
        with pytest.raises(ValueError, match="no aggregation"):
            variable.read_value()
    else:
        torch.testing.assert_close(
            variable.read_value(), tensor(expected["read"], expected["read_dtype"], variable.shape)
        )


@cases("factory", lambda case: case["function"] == "get_distribution_strategy")
def test_factory(case):
    options = {
        "distribution_strategy": "mirrored",
        "num_gpus": 0,
        "all_reduce_alg": None,
        "num_packs": 1,
        **case["args"],
    }
    result, algorithm = case.get("result"), options["all_reduce_alg"]
    if algorithm == "NCCL":  # Wart: only the strategy's name could be in any letter case.
        result = {
            "kind": "mirrored",
            "devices": ["device:GPU:0", "device:GPU:1"],
            "cross_device_ops": "nccl",
            "num_packs": 1,
        }
    has_packs = algorithm is not None and options["distribution_strategy"] != "multi_worker_mirrored"
    is_dropped = algorithm == "bogus" or (options["num_packs"] != 1 and not has_packs)  # Wart.
    if options["distribution_strategy"] in ("tpu", "parameter_server"):  # Shoal's factory knows every strategy.
        assert recipe_for(*options.values())[1] == []
    elif is_dropped or ("error" in case and result is None):
        with pytest.raises(ValueError, match=r"num_gpus|num_packs|all_reduce_alg|distribution_strategy"):
            recipe_for(*options.values())
    elif result is None:
        assert shoal.get_distribution_strategy(**options) is None
    elif result["kind"] == "multi_worker_mirrored":
        build, arguments = recipe_for(*options.values())
        assert build.func is shoal.MultiWorkerMirroredStrategy
        assert arguments == [None, shoal.CommunicationOptions(implementation=result["communication"])]
        # Wart: num_gpus was dropped.
        assert build.keywords["devices"] == ([f"gpu:{index}" for index in range(options["num_gpus"])] or ["cpu:0"])
    else:
        build, arguments = recipe_for(*options.values())
        devices = [name.removeprefix("device:").lower() for name in result["devices"]]
        ways = {"nccl": shoal.NcclAllReduce, "hierarchical_copy": shoal.HierarchicalCopyAllReduce}
        ops = result["cross_device_ops"] and ways[result["cross_device_ops"]](result["num_packs"])
        expected = {
            "one_device": (shoal.OneDeviceStrategy, devices),
            "mirrored": (shoal.MirroredStrategy, [devices, ops]),
        }
        assert (build, arguments) == expected[result["kind"]]
        if ops == shoal.NcclAllReduce() and devices == ["cpu:0"]:  # Wart: NCCL was accepted with no GPU.
            with pytest.raises(ValueError, match="NCCL needs a CUDA device"):
                build(*arguments)
