"""Launchers: each starts worker daemons as subprocesses and is a cluster that `connect` accepts."""
