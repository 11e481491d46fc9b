"""Loads into a state that differs from the one that was saved."""
