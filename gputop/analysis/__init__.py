"""What the readings mean. Pure: no clock, no driver, no I/O."""
