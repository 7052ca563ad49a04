"""Loads of known size, and the validation of gputop's readings against them."""
