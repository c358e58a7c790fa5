"""Prints, as JSON, the ops and dtypes that a worker without plug-ins has. It runs on any version."""

import json

from farside.core.dtypes import BY_NAME
from farside.ops.table import OPS
from farside_server import Server

if __name__ == "__main__":
    with Server(listen="127.0.0.1:0"):
        print(json.dumps({"ops": sorted(OPS), "dtypes": sorted(BY_NAME)}))
