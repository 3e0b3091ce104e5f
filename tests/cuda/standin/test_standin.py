"""Plants faults, to show that the stand-in catches them. Each case has a process, since errors are sticky."""

import ctypes
import os
import subprocess
import sys
import threading
import unittest
from pathlib import Path
from typing import Any

KERNELS = Path(__file__).parents[3] / "executor/cuda/src/kernels/cu"
SOURCE = (KERNELS / "prelude.cu").read_bytes() + (KERNELS / "mma.cu").read_bytes()
SOURCE += b"""
#define KERNEL extern "C" __global__ void __launch_bounds__(64)
KERNEL warp_sums(float* out) {
    float sum = threadIdx.x;
    for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
    out[threadIdx.x] = sum;
}
template <bool WAIT> __device__ void broadcast(float* out) {
    __shared__ float first;
    if (threadIdx.x == 0) first = 7;
    if (WAIT) __syncthreads();
    out[threadIdx.x] = first;
}
KERNEL with_barrier(float* out) { broadcast<true>(out); }
KERNEL without_barrier(float* out) { broadcast<false>(out); }
KERNEL overrun(float* out) { out[threadIdx.x + 1] = 0; }
KERNEL misaligned(float* out) { *(float4*)(out + 1) = make_float4(0, 0, 0, 0); }
KERNEL split_warp(float* out) { if (threadIdx.x) __syncthreads(); else *out = __shfl_sync(~0u, 1.f, 1); }
// Counts the right elements of a product, by each instruction and by what older GPUs do in its place.
template <class T> __device__ int product() {
    __shared__ __align__(16) T a[16][16], b[16][16];
    int lane = threadIdx.x % 32, right = 0;
    for (int i = threadIdx.x; i < 256; i += 64) {
        a[i / 16][i % 16] = convert<T>(i * i % 23), b[i / 16][i % 16] = convert<T>(i * i * i % 19);
    }
    __syncthreads();
    const T *of_a = &a[lane % 16][lane / 16 * 8], *of_b = &b[lane % 16][lane / 16 * 8];
    Blocks x = load_blocks<false>(of_a), y = load_blocks<true>(of_b), z = load_blocks_by_shuffles<true>(of_b);
    Sums sums[2] = {};
    multiply_add<T>(sums[0], x, y.at[0], y.at[1]);
    multiply_add_by_shuffles<T>(sums[1], load_blocks_by_shuffles<false>(of_a), z.at[2], z.at[3]);
    for (int i = 0; i < 8; i++) {
        float sum = 0;
        int row = lane / 4 + i % 4 / 2 * 8, column = i / 4 * 8 + lane % 4 * 2 + i % 2;
        for (int k = 0; k < 16; k++) sum += widen(a[row][k]) * widen(b[k][column]);
        right += __popc(__ballot_sync(~0u, sum == sums[i / 4].at[i % 4]));
    }
    return right;
}
KERNEL products(float* out) { out[threadIdx.x] = product<f16>() + product<bf16>(); }
KERNEL half_a_warp(float* out) { if (threadIdx.x % 2) *out = load_blocks<false>(out).at[0]; }
template <int LATEST, int AT_END> __device__ void copy(float* out) {
    __shared__ float4 copied[2][64];
    out[threadIdx.x] = 5;
    __syncthreads();
    for (auto& group : copied) start_copy(&group[threadIdx.x], out), group_copies();
    await_copies<LATEST>();
    out[threadIdx.x] = copied[0][threadIdx.x].x;
    await_copies<AT_END>();
}
KERNEL awaited(float* out) { copy<1, 0>(out); }
KERNEL read_early(float* out) { copy<2, 0>(out); }
KERNEL left_in_flight(float* out) { copy<1, 1>(out); }
"""
THREADS = 64


def launch(kernel: str, slip: str = "") -> None:
    """Prints the last thread's result."""
    cuda = ctypes.CDLL("libcuda.so")
    program, context, module, function, stream, memory = (ctypes.c_void_p() for _ in range(6))
    size, result = ctypes.c_size_t(), (ctypes.c_float * THREADS)()
    bytes_ = ctypes.c_size_t(ctypes.sizeof(result))

    def call(name: str, *arguments: Any) -> None:
        if status := getattr(cuda, name)(*arguments):
            sys.exit(f"{name} gave {status}")

    def enter(device: int) -> None:
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        call("cuCtxSetCurrent", context)

    call("nvrtcCreateProgram", ctypes.byref(program), SOURCE, None, 0, None, None)
    call("nvrtcCompileProgram", program, 1, (ctypes.c_char_p * 1)(b"--gpu-architecture=sm_80"))
    call("nvrtcGetCUBINSize", program, ctypes.byref(size))
    call("nvrtcGetCUBIN", program, cubin := ctypes.create_string_buffer(size.value))
    call("cuInit", 0)
    enter(slip == "other device")
    call("cuMemAlloc_v2", ctypes.byref(memory), bytes_)
    enter(0)
    call("cuModuleLoadData", ctypes.byref(module), cubin)
    call("cuModuleGetFunction", ctypes.byref(function), module, kernel.encode())
    call("cuStreamCreate", ctypes.byref(stream), 1)
    if slip == "allocation in a capture":
        call("cuStreamBeginCapture_v2", stream, 1)
        call("cuMemAlloc_v2", ctypes.byref(memory), bytes_)
    if slip.endswith("Destroy"):
        call(slip.replace("Destroy", "Create"), ctypes.byref(library := ctypes.c_void_p()))
        call("cuStreamBeginCapture_v2", stream, 1)
        other = threading.Thread(target=call, args=(slip, library))
        other.start()
        other.join()
    threads, arguments = 2 * THREADS if slip == "large block" else THREADS, ctypes.pointer(ctypes.pointer(memory))
    call("cuLaunchKernel", function, 1, 1, 1, threads, 1, 1, 0, stream, arguments, None)
    if slip == "early free":
        call("cuMemFree_v2", memory)
        call("cuStreamSynchronize", stream)
    if slip == "no wait":
        call("cuStreamCreate", ctypes.byref(stream), 1)
    if slip == "other device":
        call("cuStreamSynchronize", stream)
    call("cuMemcpyDtoHAsync_v2", result, memory, bytes_, stream)
    call("cuStreamSynchronize", stream)
    print("result", result[-1])


class PlantedFaults(unittest.TestCase):
    def test_each_is_caught(self) -> None:
        for kernel, order, slip, expected in [
            ("warp_sums", "forward", "", f"result {sum(range(32, 64))}.0"),
            ("warp_sums", "reverse", "", f"result {sum(range(32, 64))}.0"),
            ("with_barrier", "reverse", "", "result 7.0"),
            ("without_barrier", "reverse", "", "result nan"),
            ("overrun", "forward", "", "thread 63 of block 0,0,0 touched memory outside"),
            ("misaligned", "forward", "", "misaligned access"),
            ("split_warp", "forward", "", "lanes of its warp that never came"),
            ("products", "forward", "", "result 512.0"),
            ("products", "reverse", "", "result 512.0"),
            ("half_a_warp", "forward", "", "lanes of its warp that never came"),
            ("awaited", "forward", "", "result 5.0"),
            ("read_early", "forward", "", "result nan"),
            ("left_in_flight", "forward", "", "ended before it had waited for its copies"),
            ("warp_sums", "forward", "no wait", "result nan"),
            ("warp_sums", "forward", "early free", "warp_sums: an address is in no live allocation"),
            ("warp_sums", "forward", "other device", "warp_sums: an address is another device's"),
            ("warp_sums", "forward", "large block", "more threads than the kernel allows"),
            ("warp_sums", "forward", "allocation in a capture", "while it captures"),
            ("warp_sums", "forward", "cudnnDestroy", "cuLaunchKernel gave 901"),
            ("warp_sums", "forward", "cublasLtDestroy", "cuLaunchKernel gave 901"),
        ]:
            with self.subTest(kernel=kernel, order=order, slip=slip):
                env = os.environ | {"STANDIN_ORDER": order, "STANDIN_DEVICES": "2"}
                child = subprocess.run(
                    [sys.executable, __file__, kernel, slip], env=env, capture_output=True, text=True
                )
                self.assertIn(expected, child.stdout + child.stderr)


if __name__ == "__main__":
    launch(*sys.argv[1:])
