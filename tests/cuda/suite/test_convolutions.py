"""What is asked of cuDNN, and what is done when it refuses or fails."""

from collections import Counter

import numpy as np
from comparison import Comparison, Gpu, Pair, needs_standin
from graph import Graph

PLAIN, FUSED = "cudnnConvolutionForward", "cudnnConvolutionBiasActivationForward"


@needs_standin
class Library(Comparison):
    def block(self, gpu: Gpu, precision: str = "exact") -> Pair:
        """ResNet's: one convolution with ReLU, and one with a residual too."""
        g = Graph()
        y = x = g.input("x", [1, 8, "height", 6])
        for has_residual in False, True:
            y = g("Conv", y, g.weights(8, 8, 3, 3, fan_in=72), g.weights(8), pads=[1] * 4)
            y = g("Relu", g("Add", y, x) if has_residual else y)
        return self.pair(gpu, g.program(y), 5e-3, precision=precision)

    def work_of(self, pair: Pair, height: int = 5) -> Counter[str]:
        """Of one request: cuDNN's calls that succeeded, launches of the slow kernel and of epilogues, and graphs."""
        pair.gpu.call_log.write_text("")
        pair.check({"x": np.random.default_rng(0).normal(size=(1, 8, height, 6)).astype(np.float32)})
        names = [name for name in (PLAIN, FUSED, "cuGraphLaunch") for it in pair.gpu.calls(name) if it["status"] == "0"]
        kernels = (call["kernel"].rpartition("_")[0] for call in pair.gpu.calls("cuLaunchKernel"))
        return Counter(names + [kernel for kernel in kernels if kernel in ("convolve", "map")])

    def test_relu_is_fused_only_when_the_settings_allow(self) -> None:
        gpu = self.gpu()
        self.assertEqual(self.work_of(self.block(gpu)), {PLAIN: 2, "map": 2})
        self.assertEqual(self.work_of(self.block(gpu, "tf32")), {FUSED: 2})
        self.assertEqual([(call["relu"], call["residual"]) for call in gpu.calls(FUSED)], [("1", "0"), ("1", "1")])

    def test_a_refused_fusion_falls_back_to_the_plain_call(self) -> None:
        pair = self.block(gpu := self.gpu(), "tf32")
        with gpu.fault("cudnn-refuses-fusion"):
            self.assertEqual(self.work_of(pair), {PLAIN: 2, "map": 2})
            self.assertEqual(self.work_of(pair), {PLAIN: 2, "map": 2, "cuGraphLaunch": 1})
        self.assertEqual(gpu.calls(FUSED), [])

    def test_a_refusal_is_remembered_for_its_shape_and_a_failure_is_not(self) -> None:
        pair = self.block(gpu := self.gpu())
        for fault, height, then in ("cudnn-refuses", 4, {"convolve": 2}), ("cudnn-fails", 7, {PLAIN: 2, "map": 2}):
            with gpu.fault(fault):
                self.assertEqual(self.work_of(pair, height), {"convolve": 2})
            self.assertEqual(self.work_of(pair, height), then | {"cuGraphLaunch": 1})
        self.assertRegex(gpu.log(), "WARN.*in place of cuDNN's, for now")

    def test_no_status_in_a_capture_puts_the_slow_kernel_in_a_graph(self) -> None:
        pair = self.block(gpu := self.gpu())
        self.work_of(pair)
        with gpu.fault("cudnn-fails"):
            self.assertEqual(self.work_of(pair), {"convolve": 2})
        self.assertEqual(self.work_of(pair), {PLAIN: 2, "map": 2, "cuGraphLaunch": 1})

        self.work_of(pair, 8)
        with gpu.fault("cudnn-refuses-captures"):
            self.assertEqual(self.work_of(pair, 8), {PLAIN: 2, "map": 2})
        self.assertEqual(self.work_of(pair, 8), {PLAIN: 2, "map": 2, "cuGraphLaunch": 1})
