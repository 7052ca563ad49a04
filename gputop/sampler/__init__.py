"""What runs in the child process: it reads every GPU under a deadline, and makes the snapshots."""
