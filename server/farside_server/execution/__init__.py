"""Queues, the runners that execute their instructions, and the memory that they may use."""
