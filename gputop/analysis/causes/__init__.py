"""Why a GPU waits. `tracker.py` decides when to look at the host, and `rules.py` names the cause from what it saw."""
