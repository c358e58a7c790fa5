"""The data port: plain TCP beside gRPC. worker.proto describes what crosses it."""
