"""Run by a Python that has TensorFlow: prints the seconds that its compiled, empty, mirrored step takes."""

import json
import sys
import time

import tensorflow as tf


def seconds_per_step(calls: int) -> float:
    """The mean time, after warming up. The step returns a constant, or it would be compiled to nothing."""
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["/CPU:0", "/CPU:1"])
    step = tf.function(lambda: strategy.run(lambda: tf.constant(0.0)))
    for _ in range(100):
        step()
    began = time.perf_counter()
    for _ in range(calls):
        step()
    return (time.perf_counter() - began) / calls


if __name__ == "__main__":
    print(seconds_per_step(*json.loads(sys.argv[1])))
