"""The names of roots, and of the folders beside them."""

import os

from .._errors import UsageError


def absolute_root(root: str | os.PathLike[str]) -> str:
    """Fixes a relative root, so that a later chdir does not move the store."""
    name = os.fspath(root)
    if not name:
        raise UsageError("the root is empty")
    _check_no_tilde(name)
    return name if "://" in name else os.path.abspath(name)


def absolute_cache(folder: str | os.PathLike[str], option: str = "cache_dir") -> str:
    name = os.fspath(folder)
    if "://" in name:
        raise UsageError(f"{option} is a local folder, not a URL")
    _check_no_tilde(name)
    return os.path.abspath(name)


def identity(root: str) -> str:
    """Gives the usual spellings of one root the same value."""
    root = root.removeprefix("file://")
    return root.partition("?")[0].rstrip("/") if "://" in root else os.path.realpath(root)


def is_supervised(root: str) -> bool:
    """Reports whether this process runs under a `ckpt run` of that root."""
    return "CKPT_RUN" in os.environ and identity(os.environ.get("CKPT_ROOT", "")) == identity(root)


def _check_no_tilde(path: str) -> None:
    if path.partition("/")[0] == "~":
        raise UsageError(f"only a shell expands the ~ in {path!r}; use os.path.expanduser")
