"""Walking a state, to save it or to fill it."""
