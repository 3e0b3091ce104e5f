"""Compiles the attention kernels on standard input with NVIDIA's NVRTC, and checks their machine code."""

import ctypes
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

from compile_kernels import check, compile_program, open_nvrtc

CHECKED = ("sm_80", "sm_89", "sm_90")
ONLY_COMPILED = ("sm_75", "sm_120")
# An instruction has 16 bytes, and its lowest 9 bits name the operation. These agree with NVIDIA's nvdisasm.
OPCODES = {"HMMA": 0x03C, "LDSM": 0x03B, "LDGSTS": 0x1AE}


def opcodes_by_kernel(cubin: bytes) -> dict[str, set[int]]:
    """A cubin is a 64-bit ELF file, with a section of code for each kernel."""
    table, header_size, count, names_index = struct.unpack_from("<40xQ10xHHH", cubin)
    sections = [struct.unpack_from("<I20xQQ", cubin, table + index * header_size) for index in range(count)]
    names = cubin[sections[names_index][1] :]
    kernels = {}
    for name_at, start, size in sections:
        name = names[name_at : names.index(0, name_at)].decode()
        if name.startswith(".text."):
            words = struct.iter_unpack("<H14x", cubin[start : start + size])
            kernels[name.removeprefix(".text.")] = {word & 0x1FF for (word,) in words}
    return kernels


def check_code(nvrtc: ctypes.CDLL, source: str, architecture: str) -> None:
    if architecture in ONLY_COMPILED:
        compile_program(nvrtc, source, architecture)
        return
    kernels = opcodes_by_kernel(check(nvrtc, source, architecture))
    # The FP32 kernels show that the check can fail, and that they stay exact.
    for stem in ("attention_mma", "paged_mma", "attention_exact", "paged_exact"):
        assert any(name.startswith(stem) for name in kernels), f"there is no {stem} kernel"
    for name, opcodes in kernels.items():
        found = [instruction for instruction, opcode in OPCODES.items() if opcode in opcodes]
        assert found == (list(OPCODES) if "_mma_" in name else []), f"{name} has {found} on {architecture}"
    print(f"16-bit attention has {', '.join(OPCODES)} on {architecture}")


def main() -> None:
    nvrtc, source = open_nvrtc(), sys.stdin.read()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda architecture: check_code(nvrtc, source, architecture), CHECKED + ONLY_COMPILED))


if __name__ == "__main__":
    main()
