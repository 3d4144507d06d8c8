"""Run by a Python that has TensorFlow: a cluster of two workers and a server, which trains as many steps as it is told.

Keras 3 cannot use parameter servers, so the steps are compiled functions over TensorFlow's own fused updates.
"""

import itertools
import json
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

WIDTHS = {"tiny": (784, 128, 10), "wide": (1024, 2048, 2048, 2048, 10), "rec": (832, 256, 2)}


def batches(workload: str) -> Any:
    """Half of the workload's global batch, in 16 variants."""
    size, widths = (256 if workload == "rec" else 32), WIDTHS[workload]
    labels = tf.random.uniform((16, size), 0, widths[-1], tf.int64)
    if workload == "rec":
        inputs = tf.random.uniform((16, size, 26), 0, 500_000, tf.int64)
    else:
        inputs = tf.random.normal((16, size, widths[0]))
    return tf.data.Dataset.from_tensor_slices((inputs, labels)).repeat()


def adam(weight: Any) -> Callable[[Any, Any], Any]:
    m, v = (tf.Variable(tf.zeros_like(weight)) for _ in range(2))
    options = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}
    return lambda grad, powers: tf.raw_ops.ResourceApplyAdam(
        var=weight.handle, m=m.handle, v=v.handle, beta1_power=powers[0], beta2_power=powers[1], grad=grad, **options
    )


def adagrad(weight: Any) -> Callable[[Any, Any], Any]:
    total = tf.Variable(tf.zeros_like(weight))

    def update(gradient: Any, powers: None) -> Any:
        shared = {"var": weight.handle, "accum": total.handle, "lr": 1e-2, "epsilon": 1e-10}
        if not isinstance(gradient, tf.IndexedSlices):
            return tf.raw_ops.ResourceApplyAdagradV2(**shared, grad=gradient)
        rows, positions = tf.unique(gradient.indices)
        values = tf.math.unsorted_segment_sum(gradient.values, positions, tf.size(rows))
        return tf.raw_ops.ResourceSparseApplyAdagradV2(**shared, grad=values, indices=rows)

    return update


def training_step(strategy: Any, workload: str) -> Any:
    with strategy.scope():
        sizes = list(itertools.pairwise(WIDTHS[workload]))
        layers = [
            (tf.Variable(tf.random.normal(size) / size[0] ** 0.5), tf.Variable(tf.zeros(size[1]))) for size in sizes
        ]
        tables = [tf.Variable(tf.random.normal((500_000, 32)))] if workload == "rec" else []
        weights, steps = [*tables, *itertools.chain(*layers)], tf.Variable(0.0)
        updates = list(map(adagrad if tables else adam, weights))

    def step(iterator: Any) -> Any:
        x, labels = next(iterator)
        with tf.GradientTape() as tape:
            x = tf.reshape(tf.nn.embedding_lookup(tables[0], x), (-1, 832)) if tables else x
            for index, (matrix, bias) in enumerate(layers):
                x = (tf.nn.relu(x) if index else x) @ matrix + bias
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x))
        gradients = tape.gradient(loss, weights)
        with tf.device(steps.device):  # Or each number would travel to the worker and back.
            powers = None if tables else tf.unstack(tf.constant([0.9, 0.999]) ** steps.assign_add(1))
            for update, gradient in zip(updates, gradients, strict=True):
                update(gradient, powers)
        return loss

    return tf.function(step)


def coordinate(cluster: Any) -> None:
    """Answers each line `[workload, steps]` with the seconds for a step, and the last loss."""
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster, rpc_layer="grpc")
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    calls: dict[str, Any] = {"empty": (tf.function(lambda: tf.constant(0.0)), ())}
    for workload, steps in map(json.loads, sys.stdin):
        if workload not in calls:
            dataset = coordinator.create_per_worker_dataset(tf.function(lambda name=workload: batches(name)))
            calls[workload] = training_step(strategy, workload), (iter(dataset),)
        began = time.perf_counter()
        for _ in range(steps):
            result = coordinator.schedule(*calls[workload])
        coordinator.join()
        print(json.dumps([(time.perf_counter() - began) / steps, float(result.fetch())]), flush=True)


def main(addresses: str, job: str | None = None, index: str = "0") -> None:
    server, *workers = json.loads(addresses)
    cluster = tf.train.ClusterSpec({"ps": [server], "worker": workers})
    if job is not None:
        _server = tf.distribute.Server(cluster, job, int(index), protocol="grpc")
        sys.stdin.read()  # It ends with the coordinator.
        return
    roles = ("ps", "0"), ("worker", "0"), ("worker", "1")
    _tasks = [subprocess.Popen([sys.executable, __file__, addresses, *role], stdin=subprocess.PIPE) for role in roles]
    coordinate(cluster)


if __name__ == "__main__":
    main(*sys.argv[1:])
