"""Every operator that runs on the GPU, against the CPU."""

from collections.abc import Sequence

import numpy as np
import operator_cases as cases
from client import Array, Reply, Tensors, assert_close
from comparison import TOLERANCES, Comparison, Gpu
from graph import Graph, Operand
from operator_cases import Case, Input, ShapeOf, Weights

SPECIAL = [np.nan, np.inf, -np.inf, 0, -0.0, 0.5, -2.5]


def draw(spec: Input, dtype: str, rows: int, random: np.random.Generator) -> Array:
    shape = [rows if size == "n" else int(size) for size in spec.shape]
    values, dtype = np.asarray(random.uniform(spec.low, spec.high, shape)), spec.dtype or dtype
    if dtype == "bool":
        return np.asarray(values > 0)
    return values.astype(dtype) if "float" in dtype else np.floor(values).astype(np.int64).astype(dtype)


class Family:
    """Cases side by side in one program, each with inputs of its own."""

    def __init__(self, members: Sequence[tuple[Case, str]]) -> None:
        self.graph, self.random = Graph(opset=cases.OPSET), np.random.default_rng(0)
        self.inputs: dict[str, tuple[Input, str]] = {}
        self.outputs: dict[str, str] = {}
        for case, dtype in members:
            self.add(case, dtype)

    def operand(self, operand: Input | Array | float | None, dtype: str) -> Operand:
        if isinstance(operand, Weights):
            return draw(operand, dtype, 0, self.random)
        if isinstance(operand, Input):
            self.inputs[name := f"x{len(self.inputs)}"] = operand, dtype
            self.graph.input(name, operand.shape, operand.dtype or dtype)
            return self.graph("Shape", name) if isinstance(operand, ShapeOf) else name
        return np.array(operand, dtype) if isinstance(operand, float | int) else operand

    def add(self, case: Case, dtype: str) -> None:
        operands = [self.operand(operand, dtype) for operand in case.operands]
        if case.is_view:
            operands[0] = self.graph("Softmax", operands[0])
        results = self.graph.results(case.op, case.results, *operands, **case.attributes)
        for result in [self.graph("Neg", results[0])] if case.is_view else results:
            self.outputs[result] = f"{case.op} on {dtype} {case.attributes}"

    def request(self, rows: int, special: bool = False) -> Tensors:
        tensors = {name: draw(spec, dtype, rows, self.random) for name, (spec, dtype) in self.inputs.items()}
        for name, tensor in tensors.items():
            if (
                special
                and not self.inputs[name][0].is_finite
                and tensor.dtype.kind == "f"
                and tensor.size > 4 * len(SPECIAL)
            ):
                tensor.flat[self.random.choice(tensor.size, len(SPECIAL), replace=False)] = SPECIAL
        return tensors


class InBf16(Family):
    """NumPy has no BF16, so each case's operands are cast to it from FP32, and its results back."""

    def add(self, case: Case, dtype: str) -> None:
        operands = [self.operand(operand, dtype) for operand in case.operands]
        for position, given in enumerate(case.operands):
            if isinstance(given, float | int) or (isinstance(given, Input) and not given.dtype):
                operands[position] = self.graph("Cast", operands[position], to="BF16")
        for result in self.graph.results(case.op, case.results, *operands, **case.attributes):
            self.outputs[self.graph("Cast", result, to="FP32")] = f"{case.op} {case.attributes}"


class Operators(Comparison):
    def compare(self, family: list[Case], special: bool = True, gpu: Gpu | None = None) -> None:
        """Alone, repeated until a graph is replayed, and in a batch. `special` adds NaN and the like."""
        program = Family([(case, dtype) for case in family for dtype in case.dtypes])
        pair = self.pair(gpu or self.gpu(), program.graph.program(*program.outputs))
        steps = pair.gpu.plan(pair.on_gpu)["steps"]
        on_gpu = {node for step in steps if step["device"] == "cuda" for node in step["nodes"]}
        failures = {
            name: "it is not in a step on the GPU" for name in program.outputs if name.rstrip("'") not in on_gpu
        }

        alone = [program.request(rows) for rows in (1, 3, 3, 3, 3)] + [program.request(6, special)]
        together = [program.request(rows) for rows in (2, 1, 4, 1) * 3]
        replies: list[Reply] = [*map(pair.send, alone), *pair.gpu.send_together(pair.on_gpu, together)]
        for turn, (inputs, reply) in enumerate(zip(alone + together, replies, strict=True)):
            got = reply.tensors()
            for name, want in self.cpu.infer(pair.on_cpu, inputs).items():
                try:
                    assert_close(got[name], want, TOLERANCES.get(want.dtype.name, 0), f"request {turn}")
                except AssertionError as error:
                    failures.setdefault(name, str(error))
        if failures:
            self.fail("\n".join(f"{name}, {program.outputs[name]}: {why}" for name, why in failures.items()))

    def test_every_operator_has_a_case(self) -> None:
        listed = self.cpu.request("GET", "/v1/operators").json()["operators"]
        on_gpu = {operator["name"] for operator in listed if "cuda" in operator["devices"]}
        families = [value for value in vars(cases).values() if isinstance(value, list)]
        # A constant is never a step. It goes to the GPU with each case that has weights.
        self.assertEqual({case.op for family in families for case in family if not case.is_view}, on_gpu - {"Constant"})

    def test_unary(self) -> None:
        self.compare(cases.UNARY)

    def test_activations(self) -> None:
        self.compare(cases.ACTIVATIONS)

    def test_binary(self) -> None:
        self.compare(cases.BINARY)

    def test_conversions(self) -> None:
        self.compare(cases.CONVERSIONS)

    def test_reductions(self) -> None:
        self.compare(cases.REDUCTIONS)

    def test_normalisations(self) -> None:
        self.compare(cases.NORMALISATIONS)

    def test_bf16(self) -> None:
        kinds = cases.ACTIVATIONS + cases.REDUCTIONS + cases.NORMALISATIONS + cases.POOLS
        program = InBf16([(case, "float32") for case in kinds if "float16" in case.dtypes])
        pair = self.pair(self.gpu(), program.graph.program(*program.outputs), 2e-2)
        self.assertEqual(pair.devices(), ["cuda"])
        pair.check(program.request(3))
        pair.check(program.request(6, special=True))

    def test_pools(self) -> None:
        self.compare(cases.POOLS)

    def test_movement_and_views(self) -> None:
        self.compare(cases.MOVEMENT + cases.VIEWS)

    def test_products(self) -> None:
        self.compare(cases.PRODUCTS, special=False)

    def test_convolutions(self) -> None:
        self.compare(cases.CONVOLUTIONS, special=False)

    def test_convolutions_without_cudnn(self) -> None:
        self.compare(cases.CONVOLUTIONS, special=False, gpu=self.gpu(without="cudnn"))
