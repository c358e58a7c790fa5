"""Stepping into a call at a chosen point, where Python could run a signal handler or switch threads."""

import re
import sys

# Anywhere else, as in NumPy or a shape rule, an interrupt comes to the same as one just before that call.
_STATEFUL = re.compile(
    r"/farside/(?!ops/|core/|graph/|runtime/(call_site|operands|placement))|/(contextlib|threading).py"
)


class at_boundary:
    """Calls `action` at the block's `number`th call boundary: on entering a function, or on return from a built-in.

    What `action` raises comes out at that point, as a signal handler's exception would.
    """

    def __init__(self, number, action):
        self._left, self._action = number, action

    def _hook(self, frame, event, argument):
        if event in ("call", "c_return") and _STATEFUL.search(frame.f_code.co_filename):
            self._left -= 1
            if self._left < 0:
                sys.setprofile(None)
                self._action()

    def __enter__(self):
        sys.setprofile(self._hook)

    def __exit__(self, *exc_info):
        sys.setprofile(None)
