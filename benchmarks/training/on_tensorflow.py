"""The training step in TensorFlow."""

from __future__ import annotations

import functools
from collections.abc import Callable

import tensorflow as tf

from benchmarks.peers import Array, Forms
from benchmarks.peers.tensorflow_peer import EXECUTORS, W0, on_first_worker
from benchmarks.training import INITIAL, INPUTS, RATE, TARGETS


def forms() -> tuple[Forms, Forms]:
    with tf.device(W0):
        inputs, targets, rate = (tf.identity(value) for value in (INPUTS, TARGETS, RATE))
        weights = w1, b1, w2, b2 = [tf.Variable(array) for array in INITIAL]

    def step() -> None:
        with tf.GradientTape() as tape:
            hidden = tf.tanh(tf.nn.bias_add(inputs @ w1, b1))
            loss = tf.reduce_mean(tf.square(tf.nn.bias_add(hidden @ w2, b2) - targets))
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            tf.raw_ops.ResourceApplyGradientDescent(var=weight.handle, alpha=rate, delta=gradient)

    def train(step: Callable[[], None], asynchronous: bool, count: int) -> list[Array]:
        with on_first_worker(asynchronous):
            for weight, array in zip(weights, INITIAL, strict=True):
                weight.assign(array)
            for _ in range(count):
                step()
            return [weight.numpy() for weight in weights]

    eager = {name: functools.partial(train, step, asynchronous) for name, asynchronous in EXECUTORS.items()}
    compiled = tf.function(step, jit_compile=True)  # a remote worker runs it only from inside a plain function
    functions = {"tf.function": tf.function(step), "tf.function with XLA": tf.function(lambda: compiled())}
    traced = {
        f"{kind}, {name}": functools.partial(train, function, asynchronous)
        for kind, function in functions.items()
        for name, asynchronous in EXECUTORS.items()
    }
    return eager, traced
