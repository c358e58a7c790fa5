"""Traced functions and control flow: recording ops into a program, and calling it as one op on each device."""

from farside.tracing import rules as rules
