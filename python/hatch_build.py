"""Puts the ckpt binary in the wheel, as a script, so that it lands on PATH.

In a checkout it is built with Go. These variables change that:

CKPT_WHEEL_BINARY    a binary to take instead, or "none" for a wheel without one
CKPT_WHEEL_PLATFORM  the OS/ARCH of that binary, as Go spells it; by default this machine's
CKPT_WHEEL_VERSION   the release's name
"""

import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.version import InvalidVersion, Version

_VERSION = "0.2.0"

# Python's names for Go's architectures.
_LINUX_MACHINES = {
    "amd64": "x86_64",
    "arm64": "aarch64",
    "386": "i686",
    "arm": "armv7l",
    "ppc64le": "ppc64le",
    "riscv64": "riscv64",
    "s390x": "s390x",
}
_MAC_MACHINES = {"amd64": "x86_64", "arm64": "arm64"}

# A static binary suits every libc. Go needs macOS 12.
_TAGS = {
    **{
        f"linux/{arch}": f"manylinux_2_17_{name}.manylinux2014_{name}.musllinux_1_1_{name}"
        for arch, name in _LINUX_MACHINES.items()
    },
    **{f"darwin/{arch}": f"macosx_12_0_{name}" for arch, name in _MAC_MACHINES.items()},
}


class VersionHook(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        release = os.environ.get("CKPT_WHEEL_VERSION", _VERSION)
        try:
            metadata["version"] = str(Version(release))
        except InvalidVersion:  # such as "nightly", which becomes a local label
            metadata["version"] = f"{_VERSION}+{'.'.join(re.findall('[A-Za-z0-9]+', release))}"


class BinaryHook(BuildHookInterface[Any]):
    _folder: str | None = None

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        given, checkout = os.environ.get("CKPT_WHEEL_BINARY"), Path(self.root).parent
        if given == "none" or not (given or (checkout / "cmd/ckpt").is_dir()):
            self.app.display_warning("This wheel holds no binary. It will look for ckpt on PATH.")
            return
        target = os.environ.get("CKPT_WHEEL_PLATFORM") or _this_platform()
        if target and target not in _TAGS:
            raise ValueError(f"no wheel can be made for {target}, only for {', '.join(_TAGS)}")

        self._folder = tempfile.mkdtemp()
        binary = Path(self._folder, "ckpt")
        if given:
            shutil.copyfile(given, binary)
        else:
            _build(checkout, target, binary)
        binary.chmod(0o755)
        tag = _TAGS[target] if target else re.sub("[-.]", "_", sysconfig.get_platform())
        build_data.update(pure_python=False, tag=f"py3-none-{tag}")
        build_data["shared_scripts"][str(binary)] = "ckpt"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self._folder:
            shutil.rmtree(self._folder)


def _this_platform() -> str | None:
    machines = {"linux": _LINUX_MACHINES, "darwin": _MAC_MACHINES}.get(sys.platform, {})
    return next((f"{sys.platform}/{arch}" for arch in machines if machines[arch] == platform.machine()), None)


def _build(checkout: Path, target: str | None, binary: Path) -> None:
    if not shutil.which("go"):
        raise RuntimeError(
            "building ckpt from source needs Go on PATH. Install Go, or install a wheel, or set "
            'CKPT_WHEEL_BINARY to a ckpt binary of the same release, or to "none"'
        )
    system, _, arch = (target or "").partition("/")
    subprocess.run(
        ["go", "build", "-trimpath", "-ldflags=-s -w", "-o", binary, "./cmd/ckpt"],
        cwd=checkout,
        env={"GOFLAGS": "-tags=disable_grpc_modules"}
        | os.environ
        | {"CGO_ENABLED": "0", "GOOS": system, "GOARCH": arch},
        check=True,
    )
