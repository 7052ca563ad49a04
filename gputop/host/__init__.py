"""What the operating system knows: processes, their owners and jobs, and signals."""
