"""Stepping into a call at a chosen point, where Python could run a signal handler or switch threads."""

import re
import sys

# Anywhere else, as in NumPy or a shape rule, an interrupt comes to the same as one just before that call.
_STATEFUL = re.compile(
    r"/farside/(?!ops/|core/(?!waiting|progress)|graph/|runtime/(operands|dispatch/placement))|/(contextlib|threading).py"
)


class at_boundary:
    """Calls `action` at the block's `number`th call boundary: on entering a function, or on return from a built-in.

    What `action` raises comes out at that point, as a signal handler's exception would.
    """

    def __init__(self, number, action):
        self._left, self._action = number, action

    @property
    def reached(self):
        return self._left < 0

    def _hook(self, frame, event, argument):
        code = frame.f_code  # a generator expression is also "called" to be closed, where no handler runs
        if event in ("call", "c_return") and _STATEFUL.search(code.co_filename) and code.co_name != "<genexpr>":
            self._left -= 1
            if self._left < 0:
                sys.setprofile(None)
                self._action()

    def __enter__(self):
        sys.setprofile(self._hook)

    def __exit__(self, *exc_info):
        sys.setprofile(None)
