"""Choosing free GPUs for `gputop pick`, and keeping other callers from choosing the same ones."""
