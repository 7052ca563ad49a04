"""Tells someone of events: by the bell, by a command, or by the exit code."""
