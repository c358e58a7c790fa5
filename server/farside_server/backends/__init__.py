"""The array libraries that compute on a worker's devices.

`protocol` declares what the worker asks of one, `numpy` and `torch` implement it, and `devices` gives one to each
device. The rest of the worker knows a back end only through the protocol.
"""
