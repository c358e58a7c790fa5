"""Prints, as JSON, the ops and dtypes that a worker without plug-ins has. It runs on any version."""

import json

from farside.core import dtypes
from farside.ops.table import OPS
from farside_server import Server

if __name__ == "__main__":
    with Server(listen="127.0.0.1:0"):
        print(json.dumps({"ops": sorted(OPS), "dtypes": sorted(getattr(dtypes, "ALL_NAMES", dtypes.BY_NAME))}))
