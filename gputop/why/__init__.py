"""Finds the lines of Python at which a job stands while its GPU stands still. It runs only on request."""
