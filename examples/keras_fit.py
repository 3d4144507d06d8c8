"""Trains a Keras model with `fit`. It needs keras, and scikit-learn for the UCI digits of Alpaydin and Kaynak.

KERAS_BACKEND=torch python examples/keras_fit.py
KERAS_BACKEND=torch shoal launch --workers 2 examples/keras_fit.py
"""

import keras
from sklearn.datasets import load_digits

import shoal


def main(strategy, epochs=10):
    keras.utils.set_random_seed(0)
    digits = load_digits()
    images, labels = digits.images[..., None] / 16, digits.target

    with strategy.scope():
        layers = keras.layers.Conv2D(16, 3, activation="gelu"), keras.layers.Flatten(), keras.layers.Dense(10)
        model = keras.Sequential([keras.Input((8, 8, 1)), *layers])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9), loss, metrics=["accuracy"])

    stopping = keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)
    model.fit(images[:1500], labels[:1500], 128, epochs, verbose=2, callbacks=[stopping], validation_split=0.1)
    return model.evaluate(images[1500:], labels[1500:], 128, verbose=2), model.predict(images[1500:], 128, verbose=0)


if __name__ == "__main__":
    main(shoal.MultiWorkerMirroredStrategy())
