"""Training loops of many forms, chosen by the argument, round one layer whose weights are replicated."""

import gc
import sys
import threading
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

WIDTH, ROWS = 4096, 1024
mesh = Mesh(jax.devices(), "data")
everywhere, by_row = NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))
init = jax.jit(lambda: jnp.ones((WIDTH, WIDTH)), out_shardings=everywhere)


def batch(rows=ROWS):
    return jax.device_put(np.broadcast_to(np.float32(1), (8 * rows, WIDTH)), by_row)


def loss(w, x):
    return jnp.square(x @ w).mean()


@partial(jax.jit, donate_argnums=0)
def step(w, x):
    return w - jax.grad(loss)(w, x)


@partial(jax.jit, donate_argnums=0)
def critic_step(v, w, x):
    return v - jax.grad(loss)(v, x @ w)


@partial(jax.jit, donate_argnums=0)
def update(w, gradient):
    return w - gradient


@jax.jit
def label(teacher, x):
    return x @ teacher


@jax.jit
def backward(w, x, cotangent):
    return jax.vjp(label, w, x)[1](cotangent)


gradient, evaluate = jax.jit(jax.grad(loss)), jax.jit(loss)
w, x, form = init(), batch(), sys.argv[1]

if form == "evaluate first":
    for _ in range(1500):
        evaluate(w, x)
if form == "loader":
    with jax.default_device(jax.devices("cpu")[0]):
        roll = jax.jit(lambda tokens: jnp.roll(tokens, 1))
        assert [roll(np.arange(4)) for _ in range(12_000)][-1].tolist() == [3, 0, 1, 2]
if form == "set up whole":
    jax.device_put(jnp.zeros((2**18, 2**17)), by_row).delete()
if form in ("teacher", "average", "gan", "offload", "by layer"):
    other = init()
if form == "garbage":
    cycle = [init()]
    cycle.append(cycle)
    closing = (lambda copy: jax.jit(lambda: copy + 1))(init())
    closing()
    gc.collect()  # which moves the cycle to the oldest generation
    del cycle, closing
if form == "one step":
    total = gradient(w, x) + gradient(w, x)
    w = update(w, total)
    raise SystemExit

for number in range(100):
    if form == "accumulate":
        total = gradient(w, x)
        for _ in range(3):
            total = total + gradient(w, x)
        w = update(w, total)
    elif form == "by layer":
        hidden = label(w, x)
        second, cotangent = backward(other, hidden, label(other, hidden))
        w, other = update(w, backward(w, x, cotangent)[0]), update(other, second)
    elif form == "eager":
        w = w - gradient(w, x)
    elif form == "teacher":
        w = step(w, label(other, x))
    elif form == "gan":
        for _ in range(3):
            other = critic_step(other, w, x)
        w = step(w, label(other, x))
    elif form == "warm-up":
        w = step(w, batch(ROWS // 8 if number < 12 else ROWS))
    elif form == "buckets":
        w = step(w, batch(ROWS // (1, 4, 2)[number % 3]))
    else:
        w = step(w, x)
    if form == "average":
        other = update(other, w)
    if form == "offload":
        other = jax.device_put(jax.device_put(other, everywhere.with_memory_kind("pinned_host")), everywhere)
    if form == "evaluate often" and number % 4 == 0:
        float(evaluate(w, x))
    if form == "prefetch":
        thread = threading.Thread(target=evaluate, args=(w, x))
        thread.start()
        thread.join()
    assert form != "fails later" or number < 5
