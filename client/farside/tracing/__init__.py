"""Traced functions and control flow: recording ops into a program, and calling it as one op on each device."""

from farside.tracing import on_mesh as on_mesh
from farside.tracing import rules as rules
