"""Farside's benchmarks: run `make bench`, and see benchmarks/README.md for the method.

`runner` is the command. It runs each workload on each peer as a job: a process in that peer's own Python environment.
A job imports one module of `workloads`, and through it `peers` and `tools`.
"""
