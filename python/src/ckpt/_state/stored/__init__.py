"""What a checkpoint holds, as one tree of paths, whoever wrote it."""
