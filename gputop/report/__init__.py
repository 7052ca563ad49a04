"""`gputop report`: the jobs and events of a file, and two such reports side by side."""
