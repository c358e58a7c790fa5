"""A small network on handwritten digits: weights on a parameter server, one layer on each of two workers.

It then trains the same network in this process alone, and compares the losses. Needs `pip install scikit-learn`.
"""

import numpy as np
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import farside as far

EPOCHS, BATCH, RATE = 20, 64, 0.5


class Network:
    def __init__(self, home: str, first: str, second: str) -> None:
        self.first, self.second = first, second
        rng = far.random.default_rng(0)
        with far.device(home):
            self.layers = [
                {
                    "weights": far.Variable(rng.normal(0, inputs**-0.5, (inputs, outputs))),
                    "bias": far.Variable(far.zeros(outputs)),
                }
                for inputs, outputs in ((64, 128), (128, 10))
            ]

    def logits(self, images: far.Tensor) -> far.Tensor:
        with far.device(self.first):
            hidden = far.nn.relu(images @ self.layers[0]["weights"] + self.layers[0]["bias"])
        with far.device(self.second):
            return hidden @ self.layers[1]["weights"] + self.layers[1]["bias"]

    @far.function  # one op on each of the three devices; without this line it gives the same numbers, op by op
    def step(self, images: far.Tensor, labels: far.Tensor) -> far.Tensor:
        with far.GradientTape() as tape:
            loss = far.mean(far.nn.sparse_softmax_cross_entropy_with_logits(labels, self.logits(images)))
        for layer, gradients in zip(self.layers, tape.gradient(loss, self.layers), strict=True):
            for name, variable in layer.items():
                variable.assign_sub(RATE * gradients[name])
        return loss


def train(network: Network, images: np.ndarray, labels: np.ndarray, title: str) -> np.ndarray:
    """The mean loss of each epoch."""
    x, y = far.asarray(images, device=network.first), far.asarray(labels, device=network.second)
    rng, losses = np.random.default_rng(0), []
    for _ in track(range(EPOCHS), description=title):
        batches = rng.permutation(len(images))[: len(images) // BATCH * BATCH].reshape(-1, BATCH)
        epoch = [network.step(x[rows], y[rows]) for rows in batches]
        losses.append(float(far.mean(far.stack(epoch))))  # the only wait
    return np.array(losses)


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    images, held_out, labels, answers = train_test_split(images / 16, labels, random_state=0)

    with far.LocalCluster({"worker": 2, "ps": 1}) as cluster, far.connect(cluster):
        network = Network("/job:ps/task:0", "/job:worker/task:0", "/job:worker/task:1")
        losses = train(network, images, labels, "On the cluster")
        right = far.argmax(network.logits(far.asarray(held_out)), axis=1) == answers
        print(f"Loss fell from {losses[0]:.3f} to {losses[-1]:.3f}; held-out accuracy: {right.mean():.1%}")

    local = train(Network(*["/job:localhost"] * 3), images, labels, "In this process")
    print(f"Largest difference from the local run's losses: {np.abs(losses - local).max():.1e}")


if __name__ == "__main__":
    main()
