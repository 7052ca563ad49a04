"""What the readings mean. It is pure: it has no clock, no driver and no I/O. `analyst.py` is the way in."""
