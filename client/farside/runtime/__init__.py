"""Contexts, executors, handles, placement and dispatch."""
