"""The test of `timed.py` on TensorFlow's combinations. It needs tensorflow, dill, portpicker and tblib."""

import statistics
import sys
import time
from itertools import pairwise

import tensorflow as tf
from absl.testing import parameterized

distribute, kit = tf.__internal__.distribute, tf.__internal__.test.combinations
TURNS = 101
ends = []


class Timed(tf.test.TestCase, parameterized.TestCase):
    @distribute.combinations.generate(
        kit.combine(
            strategy=distribute.combinations.multi_worker_mirrored_2x1_cpu, mode="eager", turn=list(range(TURNS))
        )
    )
    def test_in_a_warm_pool(self, strategy, turn):
        totals = strategy.run(lambda: tf.distribute.get_replica_context().all_reduce("sum", tf.ones(4)))
        assert strategy.reduce("sum", totals, axis=None).numpy().tolist() == [4] * 4

    def tearDown(self):
        super().tearDown()
        if "test_in_a_warm_pool" in self.id() and distribute.combinations.in_main_process():
            ends.append(time.perf_counter())
            if len(ends) == TURNS:
                times = [1000 * (end - start) for start, end in pairwise(ends)]
                print(f"test_in_a_warm_pool: median {statistics.median(times):.1f} ms, of {len(times)}")


if __name__ == "__main__":
    sys.argv[0] = sys.executable  # Outside Bazel, it would not find a program to start its tasks with.
    distribute.multi_process_runner.test_main()
