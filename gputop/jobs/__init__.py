"""Follows jobs and events through any stream of snapshots, for the screen, `run`, `report` and notices alike."""
