"""One module for each workload. Its function takes a `Job`, checks every value, and yields `Figure`s."""
