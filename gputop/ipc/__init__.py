"""Child processes that answer in lines: both ends of their pipes, and the supervisor that keeps one running."""
