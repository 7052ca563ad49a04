"""Work on the CUDA side: loads of known size, validation, occupancy and kernel traces."""
