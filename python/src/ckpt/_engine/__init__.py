"""The ckpt binary, as Python calls it. Loops and plug-ins go through a Session."""
