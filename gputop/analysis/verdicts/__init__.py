"""What limits a GPU. `evidence.py` gathers the facts, `rules.py` decides, and `tracker.py` keeps the answer steady."""
