"""Cluster files: their syntaxes, their shapes and the `ServerDef` that they give."""
