"""What the tests share: a server on the GPU, whether real or the stand-in, and one on the CPU to compare it with."""

import contextlib
import os
import re
import shlex
import subprocess
import unittest
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from client import Reply, Server, Tensors, assert_close

ON_STANDIN = "STANDIN" in os.environ
SANITIZER = shlex.split(os.environ.get("SANITIZER", ""))
TOLERANCES = {"float16": 4e-3, "float32": 2e-5, "float64": 1e-12}

needs_standin = unittest.skipUnless(ON_STANDIN, "only the stand-in can inject faults and count calls")


class Gpu(Server):
    """Closing it fails if the stand-in or the sanitizer objected to anything."""

    def __init__(self, *flags: str, env: Mapping[str, str] | None) -> None:
        super().__init__(*flags, launcher=SANITIZER, env=env)
        self.call_log = self.folder / "calls"
        self.call_log.touch()
        self.env |= {"STANDIN_LOG": str(self.call_log), "STANDIN_FAULTS": str(self.folder)}

    def start(self) -> None:
        """The calls with which the server checks its GPUs go to a log of their own."""
        super().start()
        (self.folder / "calls-at-start").write_text(self.call_log.read_text())
        self.call_log.write_text("")

    def shadow(self, library: str) -> None:
        """Puts a library with none of its symbols ahead of it, which works wherever the real one is installed."""
        libm = re.findall(r"/\S+/libm[.-][\d.]*so\S*", Path("/proc/self/maps").read_text())[0]
        (self.folder / f"lib{library}.so").symlink_to(libm)
        if library == "cuda":
            (self.folder / "libcuda.so.1").symlink_to(libm)
        self.env["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [str(self.folder), self.env.get("LD_LIBRARY_PATH")]))

    def calls(self, name: str, at_start: bool = False) -> list[dict[str, str]]:
        log = self.folder / "calls-at-start" if at_start else self.call_log
        lines = (line.split() for line in log.read_text().splitlines() if line.startswith(name + " "))
        return [dict(note.split("=", 1) for note in line[1:]) for line in lines]

    @contextlib.contextmanager
    def fault(self, name: str, text: str = "") -> Iterator[None]:
        (self.folder / name).write_text(text)
        try:
            yield
        finally:
            (self.folder / name).unlink()

    def stop(self) -> None:
        was_running = self.process and self.process.poll() is None
        super().stop()
        log = self.log()
        assert not re.search("CUDA stand-in:|panicked", log), log[-6000:]
        if was_running and self.process:
            assert self.process.returncode == 0, f"the server ended with {self.process.returncode}:\n{log[-6000:]}"
            assert not SANITIZER or re.search(r"SUMMARY: 0 (errors|hazards)", log), log[-6000:]


@dataclass
class Pair:
    """One program on both servers."""

    gpu: Gpu
    cpu: Server
    on_gpu: str
    on_cpu: str
    tolerance: float | None = None

    def devices(self) -> list[str]:
        return [region["device"] for region in self.gpu.plan(self.on_gpu)["regions"]]

    def send(self, inputs: Tensors) -> Reply:
        return self.gpu.send(self.on_gpu, inputs)

    def send_in_batches(self, requests: Sequence[Tensors]) -> list[Reply]:
        """Requests share a run only while every stream is busy, so ever more copies are sent ahead of them."""
        for copies in [1, 2, 4, 8] + [16] * 8:
            before = self.gpu.metric("millrace_batch_size_count", self.on_gpu)
            replies = self.gpu.send_together(self.on_gpu, [*requests] * copies)
            if self.gpu.metric("millrace_batch_size_count", self.on_gpu) - before <= len(replies) * 3 / 4:
                return replies[-len(requests) :]
        raise AssertionError("the requests were never batched")

    def check(self, inputs: Tensors, reply: Reply | None = None) -> None:
        got, want = (reply or self.send(inputs)).tensors(), self.cpu.infer(self.on_cpu, inputs)
        assert got.keys() == want.keys()
        for name, expected in want.items():
            tolerance = TOLERANCES.get(expected.dtype.name, 0) if self.tolerance is None else self.tolerance
            assert_close(got[name], expected, tolerance, name)


class Comparison(unittest.TestCase):
    cpu: Server

    @classmethod
    def setUpClass(cls) -> None:
        cls.cpu = Server("--device", "cpu", "--threads", "2")
        cls.addClassCleanup(cls.cpu.close)
        cls.cpu.start()

    def gpu(
        self,
        *flags: str,
        device: str = "cuda",
        without: str = "",
        start: bool = True,
        env: Mapping[str, str] | None = None,
    ) -> Gpu:
        """A server of the test's own, so that a device that fails spoils no other test."""
        gpu = Gpu("--device", device, "--threads", "2", *flags, env=env)
        self.addCleanup(gpu.close)
        if without:
            gpu.shadow(without)
        if start:
            gpu.start()
        return gpu

    def sidecar(self, *flags: str) -> str:
        """Starts one, and gives its address."""
        command = [os.environ["MILLRACE_BIN"], "sidecar", "--listen", "127.0.0.1:0", *flags]
        sidecar = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        self.addCleanup(sidecar.communicate)
        self.addCleanup(sidecar.kill)
        assert sidecar.stdout
        return str(sidecar.stdout.readline().split()[-1])

    def pair(self, gpu: Gpu, program: bytes, tolerance: float | None = None, **settings: Any) -> Pair:
        return Pair(gpu, self.cpu, gpu.upload(program, **settings), self.cpu.upload(program), tolerance)
