"""Reverse-mode differentiation: the tape, and a rule for each op."""

from farside.autodiff import rules as rules
