"""Queues, their epochs, an executor's state and its error state."""
