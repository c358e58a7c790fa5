"""Keeping data through mistakes and restarts, and seeing what holds memory."""
