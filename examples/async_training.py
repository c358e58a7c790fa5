"""Two client processes train one model, each on half of the digits, and neither waits for the other.

The weights are shared variables on a parameter server. Each update is atomic, but a client may compute its gradient
from weights that the other is about to change. Needs `pip install scikit-learn`.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import farside as far

CLIENTS, STEPS, BATCH, RATE = 2, 250, 64, 0.5


def shared_model() -> tuple[far.Variable, far.Variable, far.Variable]:
    """The first client to ask makes the variables, and the others get the same ones."""
    with far.device("/job:ps/task:0"):
        return (
            far.Variable(far.zeros((64, 10)), shared_name="weights"),
            far.Variable(far.zeros(10), shared_name="bias"),
            far.Variable(0, shared_name="steps"),
        )


def train(addresses: dict[str, dict[int, str]], token: str, task: int, images: np.ndarray, labels: np.ndarray) -> float:
    with far.connect(addresses, token=token), far.device(f"/job:worker/task:{task}"):
        weights, bias, steps = shared_model()
        x, y, rng = far.asarray(images), far.asarray(labels), far.random.default_rng(task)

        @far.function
        def step() -> far.Tensor:
            rows = rng.integers(len(images), size=BATCH)
            with far.GradientTape() as tape:
                loss = far.mean(far.nn.sparse_softmax_cross_entropy_with_logits(y[rows], x[rows] @ weights + bias))
            for variable, gradient in zip((weights, bias), tape.gradient(loss, (weights, bias)), strict=True):
                variable.assign_sub(RATE * gradient)
            steps.assign_add(1)
            return loss

        losses = [step() for _ in range(STEPS)]
        return float(far.mean(far.stack(losses[-50:])))


def main() -> None:
    from sklearn.datasets import load_digits  # here, so that the trainers need not import it

    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(images))
    images, held_out = np.split(images[order] / 16, [1400])
    labels, answers = np.split(labels[order], [1400])

    with far.LocalCluster({"worker": CLIENTS, "ps": 1}) as cluster, far.connect(cluster):
        weights, bias, steps = shared_model()  # Holding them keeps them alive after the trainers have gone.
        # gRPC does not survive a fork.
        with ProcessPoolExecutor(CLIENTS, multiprocessing.get_context("spawn")) as pool:
            trainers = [
                pool.submit(train, cluster.cluster, cluster.token, task, images[task::CLIENTS], labels[task::CLIENTS])
                for task in range(CLIENTS)
            ]
            for task, trainer in enumerate(trainers):
                print(f"Client {task} ended with a loss of {trainer.result():.3f}")
        right = far.argmax(held_out @ weights + bias, axis=1) == answers
        print(f"Steps applied: {int(steps)}; held-out accuracy: {right.mean():.1%}")


if __name__ == "__main__":
    main()
