"""SciPy's Gaussian filter on an image that is split over a mesh. Needs `pip install scipy`."""

import numpy as np
from scipy import ndimage

import farside as far

SIGMA = 2.0
RADIUS = 8  # how far the filter looks, and so how many rows each shard needs from its neighbours


@far.remote(infer=lambda image: image)
def blur(image: np.ndarray) -> np.ndarray:
    return ndimage.gaussian_filter(image, SIGMA, radius=RADIUS)


def main() -> None:
    with far.LocalCluster(2) as cluster, far.connect(cluster), far.Mesh():
        image = far.random.default_rng(0).random((2000, 1500), dtype=far.float32)
        blurred = far.map_shards(blur, image, halo=RADIUS)
        print(
            f"{far.layout(blurred)}: the spread fell from {float(far.std(image)):.3f} to {float(far.std(blurred)):.3f}"
        )
        whole = ndimage.gaussian_filter(image.numpy(), SIGMA, radius=RADIUS)
        print(f"Largest difference from SciPy on the whole image: {np.abs(blurred.numpy() - whole).max()}")


if __name__ == "__main__":
    main()
