"""CUDA's limits that are the same on every GPU."""

WARP = 32  # threads
MAX_THREADS = 1024  # in a block
MAX_REGISTERS = 255  # for a thread

# Along x, y and z. A block's x and y are bounded by MAX_THREADS alone.
MAX_BLOCK_SIDES = (None, None, 64)
MAX_GRID_X = 2**31 - 1
MAX_GRID_SIDES = (MAX_GRID_X, 65535, 65535)
