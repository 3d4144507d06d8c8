"""Run by a Python that has TensorFlow or JAX: a contender on two CPU replicas, which answers as `contenders` does.

It reads PyTorch's weights and batches from a file. Its step is compiled whole, and is written on the framework's own
operators, with no Keras or Flax.
"""

import itertools
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

REPLICAS, HEADS = 2, 4

Weights = dict[str, Any]
Step = Callable[[], float]


class Operators(NamedTuple):
    """What the models need. Images have their channels last, which is the fast order in both frameworks."""

    numpy: Any
    linear: Callable[[Any, Any], Any]
    look_up: Callable[[Any, Any], Any]
    convolve: Callable[[Any, Any], Any]
    pool: Callable[[Any], Any]
    relu: Callable[[Any], Any]
    gelu: Callable[[Any], Any]
    softmax: Callable[[Any], Any]
    cross_entropy: Callable[[Any, Any], Any]


class Model:
    """The workloads, on weights that have PyTorch's names and layouts."""

    def __init__(self, operators: Operators, weights: Weights) -> None:
        self._ops, self._np, self._weights = operators, operators.numpy, weights

    def loss(self, workload: str, inputs: Any, labels: Any) -> Any:
        forward = {"cnn": self._cnn, "lm": self._lm, "rec": self._rec}.get(workload, self._mlp)
        return self._np.mean(self._ops.cross_entropy(forward(inputs), labels))

    def _linear(self, x: Any, layer: str) -> Any:
        rows = self._ops.linear(self._np.reshape(x, (-1, x.shape[-1])), self._weights[f"{layer}.weight"])
        return self._np.reshape(rows + self._weights[f"{layer}.bias"], (*x.shape[:-1], -1))

    def _mlp(self, x: Any, prefix: str = "") -> Any:
        layers = [name.removesuffix(".bias") for name in self._weights if name.endswith(".bias")]
        for index in range(len(layers)):
            x = self._linear(self._ops.relu(x) if index else x, f"{prefix}{2 * index}")
        return x

    def _rec(self, ids: Any) -> Any:
        return self._mlp(self._np.reshape(self._ops.look_up(self._weights["0.weight"], ids), (len(ids), -1)), "2.")

    def _cnn(self, x: Any) -> Any:
        x = self._np.transpose(x, (0, 2, 3, 1))
        for layer in "03":
            kernel = self._np.transpose(self._weights[f"{layer}.weight"], (2, 3, 1, 0))
            x = self._ops.pool(self._ops.relu(self._ops.convolve(x, kernel) + self._weights[f"{layer}.bias"]))
        return self._linear(self._np.reshape(self._np.transpose(x, (0, 3, 1, 2)), (len(x), -1)), "7")

    def _lm(self, tokens: Any) -> Any:
        x = self._ops.look_up(self._weights["tokens.weight"], tokens) + self._weights["positions"]
        blocks = sum(name.endswith("qkv.bias") for name in self._weights)
        for block in (f"blocks.{index}" for index in range(blocks)):
            x += self._linear(
                self._attend(self._linear(self._norm(x, f"{block}.norm"), f"{block}.qkv")), f"{block}.out"
            )
            hidden = self._linear(self._norm(x, f"{block}.feed_forward.0"), f"{block}.feed_forward.1")
            x += self._linear(self._ops.gelu(hidden), f"{block}.feed_forward.3")
        return self._linear(self._norm(x, f"blocks.{blocks}"), "head")

    def _attend(self, qkv: Any) -> Any:
        examples, length, _ = qkv.shape
        heads = self._np.transpose(self._np.reshape(qkv, (examples, length, 3, HEADS, -1)), (2, 0, 3, 1, 4))
        scores = heads[0] @ self._np.transpose(heads[1], (0, 1, 3, 2)) / heads.shape[-1] ** 0.5
        attended = self._ops.softmax(scores + np.triu(np.full((length, length), -1e9, np.float32), 1)) @ heads[2]
        return self._np.reshape(self._np.transpose(attended, (0, 2, 1, 3)), (examples, length, -1))

    def _norm(self, x: Any, layer: str) -> Any:
        centred = x - self._np.mean(x, -1, keepdims=True)
        scale = (self._np.mean(centred * centred, -1, keepdims=True) + 1e-5) ** -0.5
        return centred * scale * self._weights[f"{layer}.weight"] + self._weights[f"{layer}.bias"]


def on_tensorflow(workload: str, weights: Weights, batches: list[Any]) -> Step:
    """`MirroredStrategy`, with the fused Adam kernel. The values of `weights` become its variables."""
    import tensorflow as tf

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * REPLICAS)
    strategy = tf.distribute.MirroredStrategy([f"/CPU:{index}" for index in range(REPLICAS)])
    with strategy.scope():
        weights.update({name: tf.Variable(value) for name, value in weights.items()})
        moments = [[tf.Variable(tf.zeros_like(weight)) for _ in range(2)] for weight in weights.values()]
    operators = Operators(
        tf.experimental.numpy,
        lambda x, weight: tf.matmul(x, weight, transpose_b=True),
        tf.gather,
        lambda x, kernel: tf.nn.conv2d(x, kernel, 1, "SAME"),
        lambda x: tf.nn.max_pool2d(x, 2, 2, "VALID"),
        tf.nn.relu,
        tf.nn.gelu,
        tf.nn.softmax,
        lambda scores, labels: tf.nn.sparse_softmax_cross_entropy_with_logits(labels, scores),
    )

    def replica_step(batch: Any, powers: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = Model(operators, weights).loss(workload, *batch) / REPLICAS
        gradients = tf.distribute.get_replica_context().all_reduce("sum", tape.gradient(loss, list(weights.values())))
        options = {"beta1_power": powers[0], "beta2_power": powers[1], "beta1": 0.9, "beta2": 0.999}
        options["epsilon"] = 1e-8 * tf.sqrt(1 - powers[1])  # It adds epsilon before the bias correction.
        for weight, (m, v), gradient in zip(weights.values(), moments, gradients, strict=True):
            handles = {"var": weight.handle, "m": m.handle, "v": v.handle}
            tf.raw_ops.ResourceApplyAdam(**handles, grad=tf.convert_to_tensor(gradient), lr=1e-3, **options)
        return loss

    def global_step() -> Any:
        step = steps.assign_add(1)
        inputs, labels = (tf.split(column[(step - 1) % len(batches)], REPLICAS) for column in columns)
        batch = strategy.experimental_distribute_values_from_function(
            lambda replica: (inputs[replica.replica_id_in_sync_group], labels[replica.replica_id_in_sync_group])
        )
        powers = tf.constant([0.9, 0.999]) ** tf.cast(step, tf.float32)
        return strategy.reduce("sum", strategy.run(replica_step, (batch, powers)), None)

    steps, columns = tf.Variable(0), [tf.constant(np.stack(column)) for column in zip(*batches, strict=True)]
    compiled = tf.function(global_step)
    return lambda: float(compiled())


def on_jax(workload: str, weights: Weights, batches: list[Any]) -> Step:
    """`jit` over a mesh of two host devices, with Optax's Adam. It keeps the values of `weights` current."""
    os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={REPLICAS}"
    import jax
    import optax

    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("batch",))
    whole, split = (jax.NamedSharding(mesh, jax.P(*axes)) for axes in ((), ("batch",)))
    operators = Operators(
        jax.numpy,
        lambda x, weight: x @ weight.T,
        lambda table, ids: table[ids],
        lambda x, kernel: jax.lax.conv_general_dilated(
            x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        ),
        lambda x: x.reshape(len(x), x.shape[1] // 2, 2, x.shape[2] // 2, 2, -1).max((2, 4)),
        jax.nn.relu,
        lambda x: jax.nn.gelu(x, approximate=False),
        jax.nn.softmax,
        optax.softmax_cross_entropy_with_integer_labels,
    )
    adam, stream = optax.adam(1e-3), itertools.cycle(jax.device_put(batches, split))
    weights.update(jax.device_put(weights, whole))
    state = jax.device_put(adam.init(weights), whole)

    def update(weights: Weights, state: Any, batch: Any) -> Any:
        loss, gradients = jax.value_and_grad(lambda at: Model(operators, at).loss(workload, *batch))(weights)
        changes, state = adam.update(gradients, state)
        return optax.apply_updates(weights, changes), state, loss

    compiled = jax.jit(update, donate_argnums=(0, 1), out_shardings=whole)

    def step() -> float:
        nonlocal state
        updated, state, loss = compiled(weights, state, next(stream))
        weights.update(updated)
        return float(loss)

    return step


class Contender:
    """It can load one workload."""

    def __init__(self, name: str) -> None:
        self._prepare = {"TensorFlow": on_tensorflow, "JAX": on_jax}[name]

    def load_exported(self, workload: str, path: str) -> None:
        self._weights = dict(np.load(path))
        batches = list(zip(self._weights.pop("@inputs"), self._weights.pop("@labels"), strict=True))
        self._step = self._prepare(workload, self._weights, batches)

    def train(self, steps: int) -> float:
        began = time.perf_counter()
        for _ in range(steps):
            self._step()
        return (time.perf_counter() - began) / steps

    def weights(self) -> list[float]:
        flat = map(np.ravel, map(np.asarray, self._weights.values()))
        return [float(value) for weight in flat for value in weight[:: weight.size // 5000 + 1]]


if __name__ == "__main__":
    contender = Contender(sys.argv[1])
    print("null", flush=True)
    for method, arguments in map(json.loads, sys.stdin):
        print(json.dumps(getattr(contender, method)(**arguments)), flush=True)
