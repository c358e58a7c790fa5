"""Placing an op, bringing its inputs to it and issuing it."""
