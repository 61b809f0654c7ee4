"""`race`: a library against its model's own runtime, on a device.

`board.py`, `peers.py` and `timing.py` are copied to the device, whose Python may be 3.9.
"""
