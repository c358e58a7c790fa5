"""Training that survives the death of its cluster.

    python examples/resumable_training.py FOLDER --workers 2 --steps 5000

Kill it at any moment and run it again, with any number of workers. It goes on from its last checkpoint, and prints the
losses that it would have printed anyway. With no folder it shows that in a temporary one.
"""

import argparse
import os
import tempfile

import farside as far

CHECKPOINT = "state.safetensors"
SAVE_EVERY = 10
SHAPES = {"hidden": (8, 32), "output": (32, 1)}


def initial_state(homes: dict[str, object]) -> dict[str, far.Tensor]:
    """Everything that a step depends on, the optimizer's momentum included."""
    rng = far.random.default_rng(0)
    state = {"step": far.asarray(0, device=homes["step"])}
    for name, shape in SHAPES.items():
        state[name] = rng.normal(0, shape[0] ** -0.5, shape, device=homes[name])
        state[f"{name}/momentum"] = far.zeros(shape, device=homes[name])
    return state


def train_step(state: dict[str, far.Variable], step: int) -> far.Tensor:
    # The batch follows from the step's number, so there is no position in the data to save.
    x = far.random.default_rng([1, step]).normal(size=(64, 8), device=state["hidden"].device)
    y = far.sin(x[:, :1]) + x[:, 1:2] * x[:, 2:3]
    with far.GradientTape() as tape:
        loss = far.mean((far.tanh(x @ state["hidden"]) @ state["output"] - y) ** 2)
    for name, gradient in zip(SHAPES, tape.gradient(loss, [state[name] for name in SHAPES]), strict=True):
        momentum = state[f"{name}/momentum"]
        momentum.assign(0.9 * momentum + gradient)
        state[name].assign_sub(0.03 * momentum)
    state["step"].assign_add(1)
    return loss


def train(folder: str, workers: int, steps: int, log=print) -> None:
    os.makedirs(folder, exist_ok=True)
    with far.LocalCluster(workers, data_dir=folder, threads=1) as cluster, far.connect(cluster) as context:
        devices = context.devices("CPU")
        homes = {"step": devices[0]}
        for number, name in enumerate(SHAPES):
            homes[name] = homes[f"{name}/momentum"] = devices[number % len(devices)]
        if far.files.exists(CHECKPOINT, device=devices[0]):
            values = far.load(CHECKPOINT, device=homes)  # each worker reads what it is to hold
        else:
            values = initial_state(homes)
        state = {name: far.Variable(value) for name, value in values.items()}
        for step in range(int(state["step"]), steps):
            log(f"step {step}: loss {float(train_step(state, step))!r}")
            if (step + 1) % SAVE_EVERY == 0:
                far.save(CHECKPOINT, state)  # each worker writes what it holds


def demonstrate() -> None:
    straight: list[str] = []
    resumed: list[str] = []
    with tempfile.TemporaryDirectory() as folder:
        train(f"{folder}/a", 2, 60, straight.append)
        train(f"{folder}/b", 2, 35, lambda line: None)
        train(f"{folder}/b", 1, 60, resumed.append)
    print("Two workers stopped after 35 steps. One worker took up their checkpoint:", resumed[0], resumed[-1], sep="\n")
    print(f"Its {len(resumed)} losses equal those of an unbroken run: {resumed == straight[-len(resumed) :]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=5000)
    options = parser.parse_args()
    if options.folder is None:
        demonstrate()
    else:
        train(options.folder, options.workers, options.steps, lambda line: print(line, flush=True))
