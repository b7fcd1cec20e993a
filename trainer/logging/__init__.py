"""Tells of a run: in events, metrics files and trackers."""
