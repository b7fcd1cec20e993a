"""Logs a run to events, metrics files and trackers."""
