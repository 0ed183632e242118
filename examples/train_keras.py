"""Fits a Keras 3 model whose matrices are split over the GPUs of a node.

meshlens run --gpus=16 examples/train_keras.py
"""

import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np

FEATURES, WIDTH, BATCH = 256, 8192, 4096  # the batch is one process's

devices = keras.distribution.list_devices()
layouts = keras.distribution.LayoutMap(
    keras.distribution.DeviceMesh((len(devices) // 8, 8), ["batch", "model"], devices)
)
layouts[".*up/kernel"], layouts[".*down/kernel"] = (None, "model"), ("model", None)
distribution = keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch", auto_shard_dataset=False)
keras.distribution.set_distribution(distribution)
keras.config.set_dtype_policy("mixed_bfloat16")

up, down = keras.layers.Dense(4 * WIDTH, "gelu", name="up"), keras.layers.Dense(WIDTH, name="down")
model = keras.Sequential([keras.Input((FEATURES,)), keras.layers.Dense(WIDTH), up, down, keras.layers.Dense(1)])
model.compile(keras.optimizers.AdamW(), "mse")
x = np.random.default_rng(0).standard_normal((4 * BATCH, FEATURES), np.float32)
saving = keras.callbacks.ModelCheckpoint("model.weights.h5", save_weights_only=True)
model.fit(x, x.sum(1), batch_size=BATCH, epochs=100, callbacks=[saving])
