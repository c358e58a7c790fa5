"""The command: it chooses jobs, runs each in isolation, and reports."""
