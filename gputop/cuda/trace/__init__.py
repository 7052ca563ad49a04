"""gputop's end of the tracer, whose code in the job is in `gputop/injected`.

`tracer` builds it and puts it into a job, `client` connects to it, and `records` describes what it sends.
For `run --kernels`, `totals` sums the records, `summary` explains the sums, and `table` shows the result.
"""
