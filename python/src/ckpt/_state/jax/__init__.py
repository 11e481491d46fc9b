"""JAX's pytrees, Flax's modules, and the mistakes to which functional code is prone."""
