"""gRPC, which every worker and caller has. It authenticates, judges liveness, and carries what nothing else does."""

import os

# gRPC's core logs routine events, such as a peer going away, to stderr. Farside reports those itself.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
