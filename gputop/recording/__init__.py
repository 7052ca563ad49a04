"""The file that holds saved snapshots: writing it, and reading it from any position."""
