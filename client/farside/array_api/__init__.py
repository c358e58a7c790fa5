"""Tensor and the functions of the Python Array API standard, one file to a chapter."""
