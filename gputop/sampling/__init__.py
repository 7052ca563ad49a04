"""Where snapshots come from: the sampler in its child process, a file, or another host."""
