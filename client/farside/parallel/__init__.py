"""Devices that are made of others: the protocol for them, the parallel device, and its collectives."""
