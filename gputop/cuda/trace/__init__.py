"""`gputop run --kernels`: `injection` prepares `tracer.c`, `records` reads what it wrote, `summary` explains it."""
