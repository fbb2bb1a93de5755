"""Fits a small neural network to a noisy curve with JAX, on a GPU if there is one.

    hpctune run -- python fit.py

This is an ordinary JAX script. It has no marks, and does not import hpctune.
"""

import argparse
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp


def make_layers(key, width):
    shapes = list(pairwise([8, width, width, width, 1]))
    keys = jax.random.split(key, len(shapes))
    return [jax.random.normal(key, shape) / shape[0] ** 0.5 for key, shape in zip(keys, shapes, strict=True)]


def squared_error(layers, inputs, targets):
    for weights in layers[:-1]:
        inputs = jnp.tanh(inputs @ weights)
    return jnp.mean((inputs @ layers[-1] - targets) ** 2)


@partial(jax.jit, static_argnames="batch")
def update(layers, key, batch):
    key, fresh = jax.random.split(key)
    inputs = jax.random.normal(fresh, (batch, 8))
    targets = jnp.sin(inputs).sum(1, keepdims=True)
    loss, gradients = jax.value_and_grad(squared_error)(layers, inputs, targets)
    return jax.tree.map(lambda weights, slope: weights - 0.003 * slope, layers, gradients), key, loss


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--batch", type=int, default=1024)
    parser.add_argument("--width", type=int, default=256)
    args = parser.parse_args()

    key = jax.random.key(0)
    layers = make_layers(key, args.width)
    for step in range(1, args.steps + 1):
        layers, key, loss = update(layers, key, args.batch)
        if step % 10 == 0:
            print(f"step {step} loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    main()
