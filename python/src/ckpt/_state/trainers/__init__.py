"""What the checkpoints of Lightning and Transformers both leave out. Only plug-ins import this."""
