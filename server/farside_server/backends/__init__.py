"""The array libraries that compute on a worker's devices."""
