"""Checks MiniLM as ONNX Runtime's optimisers and quantisers rewrite it. Usage: compare_optimised.py HOST:PORT MODEL"""

import logging
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from beside_onnxruntime import Case, check_all
from compare_minilm import tokens
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.optimizer import optimize_model

WORDS = 500
REQUESTS = [{name: x % WORDS for name, x in tokens(*shape).items()} for shape in [(1, 1), (3, 11)]]
TUNED = "Attention LayerNormalization"


def shortened(path: str) -> onnx.ModelProto:
    """Half of the file is the vocabulary, which only slows the rewriting down."""
    model = onnx.load(path)
    (table,) = (tensor for tensor in model.graph.initializer if "word_embeddings" in tensor.name)
    table.CopyFrom(onnx.numpy_helper.from_array(np.array(onnx.numpy_helper.to_array(table)[:WORDS]), table.name))
    return model


def rewritten(path: str, folder: Path) -> Iterator[Case]:
    plain, saved = str(folder / "plain.onnx"), str(folder / "saved.onnx")
    onnx.save(shortened(path), plain)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = saved
    onnxruntime.InferenceSession(plain, options)
    yield Case("session", onnx.load(saved), REQUESTS, holds="BiasGelu", steps=TUNED)

    fusions = FusionOptions("bert")
    fusions.use_multi_head_attention = True
    optimize_model(plain, opt_level=0, optimization_options=fusions).save_model_to_file(saved)
    multi_head = onnx.load(saved)
    yield Case("multi-head", multi_head, REQUESTS, holds="MultiHeadAttention", steps=TUNED)

    optimize_model(plain, opt_level=0).save_model_to_file(saved)
    fused = onnx.load(saved)
    yield Case("fused", fused, REQUESTS, holds="Attention EmbedLayerNormalization SkipLayerNormalization", steps=TUNED)

    # An activation that rounds to the next level in one runtime and not the other moves all that follows.
    quantize_dynamic(fused, saved, weight_type=QuantType.QUInt8, extra_options={"DefaultTensorType": 1})
    yield Case("int8", onnx.load(saved), REQUESTS, 0.05, "QAttention QEmbedLayerNormalization", "Attention")

    quantizer = MatMulNBitsQuantizer(multi_head, block_size=32)
    quantizer.process()
    yield Case("int4", quantizer.model.model, REQUESTS, holds="MatMulNBits", steps="MatMulNBits Attention")


if __name__ == "__main__":
    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        check_all(sys.argv[1], [lambda: rewritten(sys.argv[2], Path(folder))])
