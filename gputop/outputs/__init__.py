"""One snapshot as text, CSV, a status line or Prometheus metrics."""
