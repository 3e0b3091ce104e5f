"""A build hook that tags the wheel with what its binary needs, so that pip refuses it where that could not start."""

import os
import re
import subprocess
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

MACHINES = {"Advanced Micro Devices X86-64": "x86_64", "AArch64": "aarch64"}
# Every system that takes manylinux wheels has these.
SYSTEM_LIBRARY = re.compile(r"(libc|libm|libdl|librt|libpthread|libgcc_s|ld-linux-[\w-]+)\.so\.\d")


def platform_of(binary: str) -> str:
    command = ["readelf", "--file-header", "--dynamic", "--version-info", "--wide", binary]
    described = subprocess.check_output(command, text=True, env=os.environ | {"LC_ALL": "C"})
    machine = re.findall(r"Machine: +(.+)", described)[0]
    glibc = max(map(int, re.findall(r"Name: GLIBC_2\.(\d+)", described)), default=None)
    if machine not in MACHINES or glibc is None:
        raise ValueError("a wheel needs a binary for Linux with glibc, on x86-64 or arm64")
    for library in re.findall(r"Shared library: \[(.+)\]", described):
        if not SYSTEM_LIBRARY.fullmatch(library):
            raise ValueError(f"the binary needs {library}, which a manylinux system may lack; link it statically")
    return f"manylinux_2_{glibc}_{MACHINES[machine]}"


class PlatformTag(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build_data.update(pure_python=False, tag="py3-none-" + platform_of(f"{self.root}/bin/millrace"))
