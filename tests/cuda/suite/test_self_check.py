"""A GPU is checked against the CPU before it takes work, by the server and by `millrace doctor`."""

import json
import re
import subprocess

import networks
from comparison import Comparison, Gpu, needs_standin

TWO = {"STANDIN_DEVICES": "2"}


def doctor(gpu: Gpu) -> tuple[int, list[dict[str, str]]]:
    """Its status, and its rows about GPUs. The server that it asks is the test's own."""
    command = [gpu.command[0], "doctor", "--json", "--data-dir", str(gpu.folder / "doctor")]
    ran = subprocess.run([*command, "--url", f"http://{gpu.address}"], env=gpu.env, capture_output=True, text=True)
    assert "CUDA stand-in:" not in ran.stderr, ran.stderr
    return ran.returncode, [check for check in json.loads(ran.stdout)["checks"] if check["name"].startswith("cuda")]


class SelfCheck(Comparison):
    def test_a_sound_gpu_passes_every_check_whatever_its_limit(self) -> None:
        status, checks = doctor(gpu := self.gpu("--gpu-memory-limit", "16KiB"))
        self.assertEqual((status, {check["status"] for check in checks}), (0, {"ok"}), checks)
        for kind in "norm", "product", "attention", "convolution", "graph":
            self.assertTrue(any(kind in check["detail"] for check in checks if check["name"] == "cuda:0"), kind)
        self.assertLessEqual(gpu.metric("millrace_resident_bytes", "cuda:0"), 16 << 10)

    @needs_standin
    def test_the_check_compiles_once_replays_a_graph_and_leaves_the_libraries_started(self) -> None:
        gpu = self.gpu(env=TWO)
        self.assertEqual(len(gpu.calls("nvrtcCompileProgram", at_start=True)), 1)
        self.assertGreater(*(len(gpu.calls(name, at_start=True)) for name in ("cuGraphLaunch", "cuStreamEndCapture")))
        self.pair(gpu, networks.residual_network(), 1e-4).check(networks.image(1, 16, 16))
        self.assertTrue(gpu.calls("cudnnConvolutionForward"))
        for name in "cudnnCreate", "cublasLtCreate":
            self.assertEqual([len(gpu.calls(name, at_start)) for at_start in (True, False)], [2, 0], name)

    @needs_standin
    def test_each_kind_of_wrong_answer_is_found_by_its_own_check(self) -> None:
        gpu = self.gpu()
        for call, failing, passing in [
            ("cuLaunchKernel device=0 kernel=map", "a pointwise kernel and a norm", "attention"),
            ("cuLaunchKernel device=0 kernel=attention", "masked attention", "product"),
            ("cuLaunchKernel device=0 kernel=paged_store", "paged attention", "masked attention"),
            ("cuLaunchKernel device=0 kernel=few_rows", "a product of few rows", "attention"),
            ("cublasLtMatmul", "a product of many rows", "attention"),
            ("cudnnConvolutionForward", "a convolution", "product"),
            ("cudnnConvolutionBiasActivationForward", "a convolution", "product"),
            ("cuGraphLaunch", "a graph of mixed batches", "norm"),
        ]:
            with self.subTest(call), gpu.fault("wrong-0", call):
                status, (summary, *checks) = doctor(gpu)
                self.assertEqual((status, summary["status"]), (1, "failed"))
                for words, expected in (failing, "failed"), (passing, "ok"):
                    self.assertEqual({it["status"] for it in checks if words in it["detail"]}, {expected}, checks)

    @needs_standin
    def test_a_wrong_gpu_is_named_and_the_other_serves(self) -> None:
        gpu = self.gpu(env=TWO, start=False)
        with gpu.fault("wrong-0", "cublasLtMatmul"):
            gpu.start()
            cause = r"cuda:0 \(Stand-in 0\) failed the check of a product of many rows in FP32: .* the CPU's is"
            self.assertRegex(gpu.log(), cause)
            pair = self.pair(gpu, networks.transformer(), 1e-4, max_batch_requests=1)
            requests = [networks.text(1, 6, turn) for turn in range(8)]
            for inputs, reply in zip(requests, gpu.send_together(pair.on_gpu, requests), strict=True):
                pair.check(inputs, reply)
            self.assertEqual(set(re.findall(r"device=(\d)", gpu.call_log.read_text())), {"1"})
            status, checks = doctor(gpu)
        self.assertEqual((status, {it["name"] for it in checks if it["status"] == "failed"}), (1, {"cuda:0"}))

    @needs_standin
    def test_with_no_sound_gpu_cuda_exits_and_auto_takes_the_cpu(self) -> None:
        for fault, text, cause in ("wrong-0", "cudnn", "check of a convolution in FP32"), ("fatal-0", "", "ECC"):
            strict, automatic = (self.gpu(device=device, start=False) for device in ("cuda", "auto"))
            with strict.fault(fault, text), self.assertRaisesRegex(ChildProcessError, rf"(?s)status 1\).*{cause}"):
                strict.start()
            with automatic.fault(fault, text):
                automatic.start()
            self.assertIn(cause, automatic.log())
            self.assertEqual(self.pair(automatic, networks.residual_network()).devices(), ["cpu"])
