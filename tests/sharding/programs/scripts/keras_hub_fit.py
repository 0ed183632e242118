"""Keras Hub's Llama under `fit`, data-parallel: layers, batch and sequence length are the arguments."""

import os
import sys

os.environ["KERAS_BACKEND"] = "jax"

import keras
import keras_hub
import numpy as np

layers, batch, length = map(int, sys.argv[1:])
keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
keras.config.set_dtype_policy("mixed_bfloat16")

backbone = keras_hub.models.Llama3Backbone(
    vocabulary_size=128256,
    num_layers=layers,
    num_query_heads=32,
    num_key_value_heads=8,
    hidden_dim=4096,
    intermediate_dim=14336,
)
model = keras_hub.models.Llama3CausalLM(backbone, preprocessor=None)
model.compile(optimizer=keras.optimizers.AdamW(1e-5), loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
local = batch // keras.distribution.distribution().num_processes
tokens = np.ones((4 * local, length), np.int32)
model.fit({"token_ids": tokens, "padding_mask": tokens}, tokens, batch_size=local, verbose=2)
