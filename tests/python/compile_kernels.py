"""Compiles the CUDA program on standard input with NVIDIA's NVRTC, and fails if any kernel spills registers."""

import ctypes
import importlib.metadata
import re
import resource
import sys
from concurrent.futures import ThreadPoolExecutor

ARCHITECTURES = ("sm_80", "sm_90")
CPU_SECONDS = 1200


def open_nvrtc() -> ctypes.CDLL:
    """Opens the wheel's files by path, so that nothing on the library path can stand in for them."""
    # NVRTC 13.0 never finishes some kernels that carry a small struct across a branch or around a loop.
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    paths = {file.name: str(file.locate()) for file in importlib.metadata.files("nvidia-cuda-nvrtc") or []}
    ctypes.CDLL(paths["libnvrtc-builtins.so.13.0"])
    return ctypes.CDLL(paths["libnvrtc.so.13"])


def compile_program(nvrtc: ctypes.CDLL, source: str, architecture: str) -> tuple[str, bytes]:
    """Gives the log and the cubin."""
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None) == 0
    options = [f"--gpu-architecture={architecture}".encode(), b"--std=c++17", b"--ptxas-options=-v"]
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    assert nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size)) == 0
    log = ctypes.create_string_buffer(size.value)
    assert nvrtc.nvrtcGetProgramLog(program, log) == 0
    assert status == 0, log.value.decode()
    assert nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size)) == 0
    cubin = ctypes.create_string_buffer(size.value)
    assert nvrtc.nvrtcGetCUBIN(program, cubin) == 0
    return log.value.decode(), cubin.raw


def check(nvrtc: ctypes.CDLL, source: str, architecture: str) -> bytes:
    """Gives the cubin."""
    log, cubin = compile_program(nvrtc, source, architecture)
    spilled = dict(re.findall(r"Function properties for (\w+)\n.*?(\d+) bytes spill stores", log))
    kernels = re.findall(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)", source)
    assert kernels and spilled.keys() >= set(kernels), f"ptxas did not report on every kernel:\n{log}"
    spills = {name: count for name, count in spilled.items() if count != "0"}
    assert not spills, f"bytes spilled on {architecture}: {spills}"
    print(f"{len(kernels)} kernels compile to {architecture} with no spills")
    return cubin


def main() -> None:
    nvrtc, source = open_nvrtc(), sys.stdin.read()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda architecture: check(nvrtc, source, architecture), ARCHITECTURES))


if __name__ == "__main__":
    main()
