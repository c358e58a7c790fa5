"""Running the user's own Python on workers: as an op, on each shard of a tensor, and as a pool's tasks."""
