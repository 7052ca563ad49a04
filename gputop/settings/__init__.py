"""The optional settings file, which gives defaults for `gputop`'s flags and its screen."""
