"""Tensor and the functions of the Python Array API standard, one file to a chapter."""

from farside.array_api import scikit_learn

scikit_learn.install()
