"""How many warps of a kernel fit on an SM, and what limits that."""
