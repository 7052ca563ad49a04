"""Functions from readings to lines of styled cells."""
