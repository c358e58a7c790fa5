"""Profiles: what each worker did, and where the client waited, on one clock."""
