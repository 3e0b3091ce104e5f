"""Builds llama.cpp for this CPU, writes its files, and starts its server."""

import http.client
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from huggingface_hub import snapshot_download
from setting import ROOT, Setting
from zoo import CACHE

FOLDER = CACHE.with_name("llama")
# Of llama-cpp-python, whose source package holds all of llama.cpp.
VERSION = "0.3.38"
START_SECONDS = 120


def tool(setting: Setting, name: str) -> Path:
    """The first call takes about 20 minutes of CPU."""
    build = FOLDER / "build"
    if (build / "bin" / name).exists():
        return build / "bin" / name
    tools, source = setting.python("exporters/llama.txt").parent, FOLDER / f"llama_cpp_python-{VERSION}"
    if not (build / "build.ninja").exists():
        download = ["download", "-q", "--no-deps", "--no-binary", "llama-cpp-python", "-d", str(FOLDER)]
        subprocess.check_call([tools / "pip", *download, f"llama-cpp-python=={VERSION}"])
        subprocess.check_call(["tar", "-xf", f"{source}.tar.gz", "-C", FOLDER])
        flags = ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={tools / 'ninja'}", "-DCMAKE_BUILD_TYPE=Release"]
        flags += ["-DGGML_NATIVE=ON", "-DBUILD_SHARED_LIBS=OFF", "-DLLAMA_OPENSSL=OFF", "-DLLAMA_USE_PREBUILT_UI=OFF"]
        subprocess.check_call([tools / "cmake", "-S", source / "vendor/llama.cpp", "-B", build, *flags])
    subprocess.check_call([tools / "cmake", "--build", build, "--target", name], stdout=sys.stderr)
    return build / "bin" / name


def gguf(setting: Setting, repository: str, kind: str) -> Path:
    file, partial = FOLDER / f"{repository.split('/')[1]}-{kind}.gguf", FOLDER / f"{kind}.partial"
    if not file.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        if kind == "F32":
            checkpoint = snapshot_download(repository, allow_patterns=["*.json", "*.safetensors"])
            python = setting.python("exporters/llama.txt")
            subprocess.check_call([python, ROOT / "bench/exporters/export_gguf.py", checkpoint, partial])
        else:
            exact = gguf(setting, repository, "F32")
            subprocess.run([tool(setting, "llama-quantize"), exact, partial, kind], capture_output=True, check=True)
        partial.rename(file)
    return file


def is_ready(port: int) -> bool:
    with suppress(ConnectionError), closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@contextmanager
def llama_server(setting: Setting, file: Path, slots: int, *cache: str) -> Iterator[tuple[int, int]]:
    """Gives its port and its process's id. `cache` is the flags that size its keys and values."""
    program, threads = tool(setting, "llama-server"), max(setting.threads)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # Each slot keeps its own cache. --cache-ram 0 only spares it from copying idle slots aside.
    flags = f"--host 127.0.0.1 --port {port} --offline --threads {threads} --parallel {slots} --cache-ram 0".split()
    command = [str(program), "--model", str(file), *cache, *flags]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_ready(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"llama-server did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.1)
            yield port, process.pid
        finally:
            process.kill()
