"""A JAX job with a common mistake, and a healthy one: `python mistakes_jax.py NAME [--mended]`.

known.py lists them. They are sized for an H100. Without a GPU they run with tiny sizes.
"""

import os
import random

import jax
import jax.numpy as jnp
import numpy
import optax
import steps

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX reads it when it first uses the GPU
optimizer = optax.adamw(1e-4)


def loss_of(layers, batch, length):
    """Rows from `length` on are padding."""
    x = batch
    for layer in layers:
        x = jax.nn.relu(x @ layer.astype(jnp.bfloat16))
    errors = jnp.square((x - batch).astype(jnp.float32)).mean(1)
    return jnp.where(jnp.arange(len(batch)) < length, errors, 0).sum() / length


@jax.jit
def train(state, batch, length):
    layers, moments = state
    updates, moments = optimizer.update(jax.grad(loss_of)(layers, batch, length), moments, layers)
    return optax.apply_updates(layers, updates), moments


def state_and_data(width, depth, rows=16384):
    """From NumPy's random numbers, since JAX's take seconds to compile."""
    if jax.default_backend() == "cpu":
        width, rows = 64, 1024
    square = numpy.random.default_rng(0).standard_normal((width, width), numpy.float32)
    layers = [jax.device_put(square * (2 / width) ** 0.5) for _ in range(depth)]
    data = numpy.tile(square.astype(jnp.bfloat16), (rows // width, 1))
    return (layers, optimizer.init(layers)), jax.device_put(data)


def healthy_jax():
    state, data = state_and_data(width=4096, depth=6)
    while True:
        state = train(state, data, len(data))
        jax.block_until_ready(state)
        steps.tick()


def jax_shapes(mended):
    state, data = state_and_data(width=2048, depth=4)
    while True:
        length = random.randrange(len(data) // 2, len(data), 8)
        state = train(state, data if mended else data[:length], length)  # planted: jax_shapes
        jax.block_until_ready(state)
        steps.tick()


if __name__ == "__main__":
    steps.main(globals())
