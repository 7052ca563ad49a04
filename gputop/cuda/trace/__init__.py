"""`gputop run --kernels`: which kernels a job ran, and what that says about its speed.

`tracer` puts `tracer.c` into the job, `records` reads what that wrote, `summary` merges and explains the records,
and `table` shows the result.
"""
