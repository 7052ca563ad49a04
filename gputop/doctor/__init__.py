"""The checks and remedies of `gputop doctor`."""
