"""What the readings mean. It has no clock, no driver and no I/O.

The sampler adds verdicts through `annotator.py`, and its parent adds warnings through `warnings/stage.py`.
"""
