"""Has `fit`, `evaluate` and `predict` of Keras 3 run on the strategy in whose scope a model was built.

Keras's loops and callbacks stay in the script. Only `train_step`, `test_step` and `predict_step` go through `run`.
"""

import os

os.environ["KERAS_BACKEND"] = "torch"  # However the script chose it, helpers have to import the same.
