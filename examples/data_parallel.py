"""Data-parallel training that goes on when a worker is killed. Needs `pip install scikit-learn`, for the digits.

Each worker holds a replica of the weights and takes a share of each batch. The gradients are summed between the
workers, so the losses are those of one device that sees whole batches, however many workers there are.
"""

import contextlib
import subprocess
import sys

import numpy as np
from sklearn.datasets import load_digits

import farside as far

EPOCHS, BATCH, RATE = 8, 100, 0.5
TRAINING_ROWS = 1500

images, labels = load_digits(return_X_y=True)
order = np.random.default_rng(0).permutation(len(images))
images, labels = images[order] / 16, labels[order]
BATCHES = [(images[n : n + BATCH], labels[n : n + BATCH]) for n in range(0, TRAINING_ROWS, BATCH)]


def initial_weights():
    rng = np.random.default_rng(1)
    return [rng.normal(0, 0.15, (64, 48)), np.zeros(48), rng.normal(0, 0.15, (48, 10)), np.zeros(10)]


def predict(weights, x):
    w1, b1, w2, b2 = weights
    return far.tanh(x @ w1 + b1) @ w2 + b2


def step(weights, x, y, combine):
    with far.GradientTape() as tape:
        loss = far.sum(far.nn.sparse_softmax_cross_entropy_with_logits(y, predict(weights, x))) / BATCH
    loss, *gradients = combine([loss, *tape.gradient(loss, weights)])
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.assign_sub(RATE * gradient)
    return loss


def train_alone():
    weights = [far.Variable(array) for array in initial_weights()]
    return [sum(float(step(weights, x, y, list)) for x, y in BATCHES) / len(BATCHES) for _ in range(EPOCHS)]


def train_in_parallel(context, tasks, after_step):
    losses, saved = [], initial_weights()
    while len(losses) < EPOCHS:
        device = far.ParallelDevice(tasks)
        try:
            with device:
                weights = [far.Variable(value) for value in saved]
                shards = [(device.split(x), device.split(y)) for x, y in BATCHES]
                while len(losses) < EPOCHS:
                    total = 0.0
                    for number, (x, y) in enumerate(shards):
                        total = total + step(weights, x, y, far.all_reduce)
                        after_step(len(losses), number)
                    # A fault may catch the replicas halfway through a step, so each epoch leaves a whole state behind.
                    loss, *state = [device.unpack(t)[0].numpy() for t in (total / len(shards), *weights)]
                    losses, saved = [*losses, float(loss)], state
                    print(f"epoch {len(losses)} on {len(tasks)} workers: loss {loss:.6f}")
                far.wait()
        except far.errors.UnavailableError as error:
            far.clear_error()
            survivors = [task for task in tasks if context.check_alive(task)]
            if not survivors or survivors == tasks:
                raise
            tasks = survivors
            print(f"lost {error.device}; going on with {len(tasks)} workers")
    return losses, saved


@contextlib.contextmanager
def worker_processes(count):
    """Daemons started by hand, so that one can be killed. A LocalCluster would do otherwise."""
    command = [sys.executable, "-m", "farside_server", "worker", "--listen", "127.0.0.1:0", "--threads", "1"]
    with contextlib.ExitStack() as stack:
        processes = []
        for _ in range(count):
            process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
            processes.append(stack.enter_context(process))
            stack.callback(process.terminate)
        yield processes, [process.stdout.readline().split()[-1] for process in processes]


def main():
    expected = train_alone()
    with worker_processes(3) as (processes, addresses), far.connect(addresses) as context:

        def kill_a_worker(epoch, number):
            if (epoch, number) == (3, 7):
                processes[0].kill()

        losses, weights = train_in_parallel(context, [f"/job:worker/task:{n}" for n in range(3)], kill_a_worker)
    np.testing.assert_allclose(losses, expected, rtol=1e-9)
    guesses = far.argmax(predict(weights, images[TRAINING_ROWS:]), axis=1).numpy()
    right = np.mean(guesses == labels[TRAINING_ROWS:])
    print(f"The losses match one device's, and {right:.1%} of held-out rows are right")


if __name__ == "__main__":
    main()
