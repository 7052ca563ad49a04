"""Following one job through snapshots, and the report on it that `gputop run` prints."""
