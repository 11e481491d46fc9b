"""Finding a data loader's place again: Batches, and what it shares with loaders that a state holds."""
