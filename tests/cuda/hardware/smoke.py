"""Fails unless `millrace doctor`, PyTorch and a small transformer all work on the GPU."""

import json
import os
import subprocess
import tempfile

import networks
import torch
from client import Server, assert_close
from jobs import NOTE
from measuring import DEVICE, REHEARSAL, gpu_bytes, running

if __name__ == "__main__":
    command = [os.environ["MILLRACE_BIN"], "doctor", "--json", "--data-dir", tempfile.mkdtemp()]
    # The doctor also asks a server, which must not be somebody else's.
    with running(Server("--device", "cpu")) as cpu:
        env = cpu.env | {"MILLRACE_URL": f"http://{cpu.address}"}
        checks = json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE).stdout)["checks"]
        cuda = next(check for check in checks if check["name"] == "cuda")
        print(f"{NOTE}millrace doctor: {cuda['detail']}")
        assert cuda["status"] == "ok", f"millrace doctor finds no GPU that works: {cuda['detail']}"

        assert torch.ones(8, device=DEVICE).sum().item() == 8
        name = "the CPU" if REHEARSAL else torch.cuda.get_device_name()
        print(f"{NOTE}PyTorch {torch.__version__} on {name}, with {gpu_bytes() >> 30} GiB of GPU memory")

        with running(Server("--device", "cuda")) as gpu:
            program, inputs = networks.transformer(), networks.text(2, 9)
            got, want = (server.infer(server.upload(program), inputs) for server in (gpu, cpu))
            for output in want:
                assert_close(got[output], want[output], 1e-4, output)
