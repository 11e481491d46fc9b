"""What the checkpoints of Lightning and Transformers both leave out. Only their plug-ins import this."""
