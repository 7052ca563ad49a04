"""What snapshots become, apart from the screen."""
