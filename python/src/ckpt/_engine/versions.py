"""The oldest releases of the frameworks that ckpt works with. scripts/conda-env.sh installs them."""

import re
import sys

from .._errors import UsageError

OLDEST = {"torch": (2, 6), "lightning": (2, 5), "transformers": (4, 57), "accelerate": (1, 10)}


def check(package: str) -> None:
    """Refuses an older release, if the program has imported one. Call it before a root is fenced."""
    found = str(getattr(sys.modules.get(package), "__version__", ""))
    release = re.match(r"(\d+)\.(\d+)", found)
    if release and tuple(map(int, release.groups())) < OLDEST[package]:
        oldest = ".".join(map(str, OLDEST[package]))
        raise UsageError(f"ckpt needs {package} {oldest} or newer, and this is {found}: upgrade it")
