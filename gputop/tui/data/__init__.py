"""What the screen knows: snapshots, their history, and the rows and faults that follow from them."""
