"""Where the parent process gets its snapshots: this machine's sampler, a recording, or other hosts."""
