"""A Keras model that is built in a strategy's scope gives the numbers of Keras alone."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import settings
import torch
from setups import CENTRAL_2, MIRRORED_2, MIRRORED_3, ONE_DEVICE, SUMMING_2

import shoal
from shoal.testing import strategies

pytestmark = pytest.mark.slow
TWO_TASKS = "multi_worker_mirrored_2x1_cpu"
everywhere = strategies(MIRRORED_3, TWO_TASKS)

_draw = np.random.default_rng(0)
X, Y = _draw.normal(size=(17, 4)).astype("float32"), _draw.integers(2, size=17)  # Batches of 8, 8 and 1.
WEIGHTS, IDS = _draw.uniform(size=17).astype("float32"), _draw.integers(3, size=(17, 5))
IDS[:, 0] = 1


@pytest.fixture
def keras(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    return pytest.importorskip("keras")


def assert_like_keras_alone(keras, strategy, build, use):
    outcomes = []
    for block in (strategy.scope, nullcontext):
        keras.utils.set_random_seed(0)
        with block():
            model = build()
        outcomes.append((use(model), model.get_weights()))
    keras.tree.map_structure(lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-5), *outcomes)


def fit(model, x=X, y=Y, **options):
    return model.fit(x, y, batch_size=8, epochs=2, verbose=0, **options).history


def classifier(keras, *middle, **options):
    layers = keras.layers.Dense(6, "tanh", kernel_regularizer="l2"), *middle, keras.layers.Dense(1, "sigmoid")
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile(**{"optimizer": keras.optimizers.SGD(0.1, 0.9), "loss": "binary_crossentropy", **options})
    return model


@strategies(MIRRORED_3, TWO_TASKS, ONE_DEVICE, CENTRAL_2)
def test_fit_evaluate_and_predict(keras, strategy):
    def build():
        optimizer = keras.optimizers.AdamW(0.01, global_clipnorm=0.1, use_ema=True)
        return classifier(keras, optimizer=optimizer, metrics=["accuracy", "auc"], weighted_metrics=["recall"])

    def use(model):
        history = fit(model, sample_weight=WEIGHTS, validation_data=(X[:5], Y[:5]))
        on_batch = model.train_on_batch(X, Y), model.test_on_batch(X, Y), model.predict_on_batch(X)
        return history, on_batch, model.evaluate(X, Y, 5, verbose=0), model.predict(X, 8, verbose=0)

    assert_like_keras_alone(keras, strategy, build, use)


@strategies(MIRRORED_3, TWO_TASKS)
def test_each_replica_gets_its_part_and_its_own_dropout(keras, strategy):
    class Telling(keras.Model):
        def __init__(self):
            super().__init__()
            self.dropout = keras.layers.Dropout(0.5)

        def call(self, x):
            return {"replica": x[:, 0] * shoal.get_replica_context().replica_id_in_sync_group} | {
                "kept": self.dropout(x, training=True)
            }

    with strategy.scope():
        model = Telling()
    replicas = strategy.num_replicas_in_sync
    model(np.ones((1, 64)))
    outputs = model.predict(np.ones((2 * replicas, 64)), batch_size=replicas, verbose=0)
    assert outputs["replica"].tolist() == 2 * list(range(replicas))
    assert len(np.unique(outputs["kept"], axis=0)) == 2 * replicas


@everywhere
@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "sum", "mean_with_sample_weight"])
def test_masks_and_reductions_with_two_outputs(keras, strategy, reduction):
    def build():
        ids = keras.Input((5,), dtype="int32", name="ids")
        hidden = keras.layers.Embedding(3, 4, mask_zero=True)(ids)
        pooled = keras.layers.Dense(1, activity_regularizer="l2")(keras.layers.GlobalAveragePooling1D()(hidden))
        model = keras.Model({"ids": ids}, {"tags": keras.layers.Dense(3)(hidden), "score": pooled})
        losses = {"tags": keras.losses.SparseCategoricalCrossentropy(True, reduction=reduction)}
        losses["score"] = keras.losses.MeanSquaredError(reduction)
        model.compile("sgd", losses, steps_per_execution=2, weighted_metrics={"tags": "accuracy"})
        return model

    def use(model):
        weights = {"tags": WEIGHTS[:, None].repeat(5, 1), "score": WEIGHTS}
        history = fit(model, {"ids": IDS}, {"tags": IDS[:, ::-1].copy(), "score": Y}, sample_weight=weights)
        return history, model.predict({"ids": IDS}, 8, verbose=0)

    assert_like_keras_alone(keras, strategy, build, use)


@everywhere
def test_custom_step_with_metrics_that_are_not_sums(keras, strategy):
    class Worst(keras.Metric):
        def __init__(self):
            super().__init__(name="worst")
            self.error = self.add_variable((), "zeros")

        def update_state(self, errors):
            self.error.assign(keras.ops.maximum(self.error, errors.max()))

        def result(self):
            return self.error.value.clone()

    class Custom(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner, self.worst = torch.nn.Linear(4, 1), Worst()

        def call(self, x):
            return self.inner(x)[:, 0]

        def train_step(self, data):
            self.zero_grad()
            errors = (self(data[0]) - data[1]).square()
            errors.mean().backward()
            with torch.no_grad():
                self.optimizer.apply([each.value.grad for each in self.trainable_weights], self.trainable_weights)
            trackers[-1].update_state(errors.mean())
            self.worst.update_state(errors)
            return {"mean": trackers[-1].result(), "worst": self.worst.result(), "last": errors.mean()}

    def build():
        trackers.append(keras.metrics.Mean())
        (model := Custom()).compile("adam")
        return model

    trackers = []
    assert_like_keras_alone(keras, strategy, build, fit)


@strategies(MIRRORED_3)
def test_globals_that_are_read_through_a_module_reach_every_replica(keras, strategy, monkeypatch):
    class Adjust(keras.Layer):
        def call(self, x):
            return settings.adjust(x) * settings.SCALE

    def use(model):
        monkeypatch.setattr(settings, "SCALE", 2.0)
        monkeypatch.setattr(settings, "SHIFTS", {"by": [0.0]})
        first = fit(model)
        settings.SCALE = 0.5
        second = fit(model)
        settings.SHIFTS["by"][0] = 1.0
        return first, second, fit(model)

    assert_like_keras_alone(keras, strategy, lambda: classifier(keras, Adjust()), use)


@everywhere
def test_what_callbacks_change_reaches_every_replica(keras, strategy):
    factor = 1.0

    class Scale(keras.Layer):
        gain = 1.0

        def call(self, x):
            return x * self.gain * factor

    def use(model):
        nonlocal factor
        factor = 1.0

        def change(batch, logs):
            nonlocal factor
            if batch:
                factor *= 0.8
            else:
                model.layers[1].gain += 0.5

        callbacks = [
            keras.callbacks.LambdaCallback(on_train_batch_end=change),
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
            keras.callbacks.EarlyStopping("loss", mode="max", restore_best_weights=True),
        ]
        first = fit(model, callbacks=callbacks)
        model.layers[0].trainable = False
        model.compile("rmsprop", "mse")
        return first, fit(model)

    assert_like_keras_alone(keras, strategy, lambda: classifier(keras, Scale()), use)


@everywhere
def test_batch_normalisation(keras, strategy):
    def build():
        return shoal.sync_batch_norm(classifier(keras, keras.layers.BatchNormalization()))

    assert_like_keras_alone(keras, strategy, build, lambda model: fit(model, X[:15], Y[:15]))
    with strategy.scope():
        model = keras.Sequential([keras.layers.BatchNormalization(momentum=0.0)])
        model.compile("sgd", "mse")
    model.train_on_batch(X, X)
    np.testing.assert_allclose(model.layers[0].moving_mean.numpy(), X.mean(0), atol=1e-6)


@everywhere
def test_files_are_written_once_and_an_interrupted_fit_resumes(keras, strategy, tmp_path):
    def interrupt(epoch, logs):
        if epoch == 1:
            raise InterruptedError

    def use(model):
        folder = tmp_path / ("together" if not logs else f"alone {os.getpid()}")
        folder.mkdir(exist_ok=True)
        callbacks = [
            keras.callbacks.BackupAndRestore(folder / "backup"),
            keras.callbacks.CSVLogger(folder / "log.csv", append=True),
            keras.callbacks.ModelCheckpoint(folder / "model.keras"),
        ]
        with pytest.raises(InterruptedError):
            fit(model, callbacks=[*callbacks, keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)])
        model.set_weights([weight * 0 for weight in model.get_weights()])
        history = fit(model, callbacks=callbacks)
        logs.append((folder / "log.csv").read_text().splitlines())
        return history, len(logs[-1]), keras.models.load_model(folder / "model.keras").get_weights()

    logs = []
    assert_like_keras_alone(keras, strategy, lambda: classifier(keras), use)


@strategies(MIRRORED_2)
def test_deep_model(keras, strategy):
    def build():
        hidden = inputs = keras.Input((4,))
        for _ in range(100):
            hidden = hidden + keras.layers.Dense(4, "tanh")(hidden) / 100
        return keras.Model(inputs, hidden)

    assert_like_keras_alone(keras, strategy, build, lambda model: model.predict(X, verbose=0))


@strategies(MIRRORED_2)
def test_jit_compile(keras, strategy):
    def use(model):
        return fit(model, X[:16], Y[:16], validation_data=(X[:8], Y[:8]))

    def force_backend(name):
        torch.compiler.set_stance("default", force_backend=name)

    strategy.run(force_backend, args=("aot_eager",))  # It needs no compiler.
    try:
        assert_like_keras_alone(keras, strategy, lambda: classifier(keras, jit_compile=shoal.has_strategy()), use)
    finally:
        strategy.run(force_backend, args=(None,))


@strategies(MIRRORED_2)
def test_layer_that_cannot_be_sent_is_named(keras, strategy):
    with strategy.scope():
        model = classifier(keras, keras.layers.Identity(name="locked"))
    model.layers[1].lock = threading.Lock()
    with pytest.raises(TypeError, match="`locked`"):
        fit(model)
    del model.layers[1].lock
    assert len(fit(model)["loss"]) == 2


@strategies(SUMMING_2)
def test_summing_strategy_is_refused(keras, strategy):
    with strategy.scope(), pytest.raises(ValueError, match="give the loss reduction='sum'"):
        fit(classifier(keras))


def test_parameter_servers_are_refused(keras):
    with (
        shoal.ParameterServerStrategy(num_workers=1) as strategy,
        strategy.scope(),
        pytest.raises(ValueError, match="Keras waits for each step"),
    ):
        fit(classifier(keras))


@strategies(MIRRORED_2)
def test_model_in_the_scripts_own_step_is_refused(keras, strategy):
    with strategy.scope():
        model = classifier(keras)
    with pytest.raises(TypeError, match="Override train_step"):
        strategy.run(model, args=(torch.ones(1, 4),))
    assert len(fit(model)["loss"]) == 2


@strategies(MIRRORED_2)
def test_dropped_model_is_freed(keras, strategy):
    with strategy.scope():
        model = classifier(keras)
    fit(model)
    dropped = weakref.ref(model)
    del model
    gc.collect()
    assert dropped() is None


def test_keras_is_imported_by_the_script_alone_and_outlives_the_strategy(keras):
    script = """if True:
        import sys, numpy, shoal
        with shoal.MirroredStrategy(["cpu:0", "cpu:1"]) as strategy:
            with strategy.scope():
                assert "keras" not in sys.modules
                import keras
                count = lambda x: x * shoal.get_replica_context().num_replicas_in_sync
                model = keras.Sequential([keras.layers.Lambda(count)])
            print(model.predict(numpy.ones((2, 1)), verbose=0).sum())
        print(model.predict(numpy.ones((2, 1)), verbose=0).sum())
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["4.0", "2.0"]
