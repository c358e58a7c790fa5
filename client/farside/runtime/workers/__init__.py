"""One remote worker: its state, its session, its connection and its transfers. Nothing here knows an executor."""
