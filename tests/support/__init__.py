"""What the tests share. Processes that they start import it too, with `tests/` on their PYTHONPATH."""
