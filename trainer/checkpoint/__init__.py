"""Saves a run's state while it trains, and chooses the step to export."""
