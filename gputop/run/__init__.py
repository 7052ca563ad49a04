"""`gputop run`: watches the GPUs while a command runs, and reports on it."""
