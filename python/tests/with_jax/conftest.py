"""These tests run in an environment that has JAX and no PyTorch, on four CPU devices."""

import os

os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4", JAX_DISABLE_MOST_OPTIMIZATIONS="1")
