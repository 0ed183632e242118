"""Tunix's `PeftTrainer` on a Llama with random weights: layers, batch and sequence length are the arguments."""

import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import mesh_utils
from tunix.models.dummy_model_creator import create_dummy_model
from tunix.models.llama3 import model as llama
from tunix.sft import peft_trainer, utils

layers, batch, length = map(int, sys.argv[1:])
mesh = jax.sharding.Mesh(mesh_utils.create_device_mesh((jax.device_count() // 2, 2)), ("fsdp", "tp"))
config = dataclasses.replace(llama.ModelConfig.llama3p1_8b(), num_layers=layers)


def model_input(example):
    mask = example.input_tokens != 0
    return {
        "input_tokens": example.input_tokens,
        "input_mask": example.input_mask,
        "positions": utils.build_positions_from_mask(mask),
        "attention_mask": utils.make_causal_attn_mask(mask),
    }


local = (batch // jax.process_count(), length)
data = [peft_trainer.TrainingInput(np.ones(local, np.int32), np.ones(local, jnp.bool_)) for _ in range(6)]
model = create_dummy_model(llama.Llama3, config, mesh, jnp.bfloat16)
with mesh:
    settings = peft_trainer.TrainingConfig(eval_every_n_steps=4, max_steps=6)
    trainer = peft_trainer.PeftTrainer(model, optax.adamw(1e-5), settings).with_gen_model_input_fn(model_input)
    trainer.train(data, data[:1])
