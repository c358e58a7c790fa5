"""A plug-in for any version, whose op fails on a worker that runs other code than the client expects."""

import farside as far
from support.source_check import check_source

FARSIDE_PLUGIN_API = 1
__version__ = "1"


@far.register_op("check_source", infer=lambda x: x)
def _kernel(x, *, root: str):
    check_source(root)
    return x.copy()


def check_worker(device, root):
    far.execute("check_source", far.zeros(1, device=device), root=root).wait()
