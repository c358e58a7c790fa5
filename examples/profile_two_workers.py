"""Profile a two-stage pipeline on two workers, print the summary, and save a trace for Perfetto.

python examples/profile_two_workers.py [trace.json]
"""

import sys

import numpy as np

import farside as far

FIRST, SECOND = "/job:worker/task:0", "/job:worker/task:1"


def main(path: str) -> None:
    rng = np.random.default_rng(0)
    batches = rng.normal(size=(4, 1024, 1024)).astype(np.float32)
    with far.LocalCluster(2) as cluster, far.connect(cluster):
        w1, w2 = (far.asarray(batches[0] / 32, device=task) for task in (FIRST, SECOND))
        far.wait()
        with far.profile() as p:
            outputs = []
            for batch in batches:
                hidden = far.tanh(far.asarray(batch, device=FIRST) @ w1)
                outputs.append(hidden.to_device(SECOND) @ w2)
            results = [output.numpy() for output in outputs]
    print(p.summary())
    p.save(path)
    print(f"\nComputed {len(results)} batches. Open {path} in Perfetto.")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "trace.json")
