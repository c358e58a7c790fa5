"""A context, its membership and its executors."""

from farside.runtime.context.context import WorkerStatus as WorkerStatus  # where older pickles look for it
