"""Farside."""
