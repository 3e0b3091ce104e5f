//! The domain `com.microsoft`: what ONNX Runtime's optimiser and quantisers write.

mod activation;
mod attention;
mod blocks;
mod distance;
mod gather;
mod group_query;
mod normalization;
mod products;
mod quantized;

use millrace_ir::Op;

use crate::Definition;

pub const DOMAIN: &str = "com.microsoft";

pub(crate) const TABLE: &[Definition] = &[
    Definition::new("Attention", (2, 7), attention::projected),
    Definition::new("BiasAdd", (3, 3), activation::bias_add),
    Definition::new("BiasGelu", (2, 2), |_| activation::gelu("none")),
    Definition::new("BiasSplitGelu", (2, 2), activation::split_gelu),
    Definition::new("CDist", (2, 2), distance::Distances::build),
    Definition::new("DequantizeLinear", (2, 3), quantized::dequantize),
    Definition::new("DynamicQuantizeMatMul", (3, 5), quantized::dynamic_product),
    Definition::new("EmbedLayerNormalization", (7, 9), normalization::embed),
    Definition::new("FastGelu", (1, 2), |_| activation::gelu("tanh")),
    Definition::new("FusedConv", (2, 4), products::convolution),
    Definition::new("FusedGemm", (2, 3), products::gemm),
    Definition::new("FusedMatMul", (2, 2), products::matmul),
    Definition::new("GatherBlockQuantized", (3, 4), gather::GatherBlocks::build),
    Definition::new("Gelu", (1, 1), |_| activation::gelu("none")),
    Definition::new("GemmFastGelu", (2, 3), products::gemm_gelu),
    Definition::new("GroupNorm", (3, 3), normalization::group),
    Definition::new("GroupQueryAttention", (7, 17), group_query::build),
    Definition::new("MatMulIntegerToFloat", (4, 7), quantized::product_to_float),
    Definition::new("MatMulNBits", (3, 6), blocks::matmul),
    Definition::new("MultiHeadAttention", (1, 10), attention::multi_head),
    Definition::new("NhwcConv", (2, 3), products::channels_last_convolution),
    Definition::new("QAttention", (5, 9), attention::quantized),
    Definition::new("QEmbedLayerNormalization", (18, 18), normalization::quantized_embed),
    Definition::new("QGemm", (6, 9), quantized::gemm),
    Definition::new("QLinearAdd", (7, 8), |it| quantized::around(it, "Add", 2)),
    Definition::new("QLinearAveragePool", (4, 5), |it| quantized::pool(it, "AveragePool")),
    Definition::new("QLinearConcat", (5, Definition::MANY), quantized::concat),
    Definition::new("QLinearGlobalAveragePool", (4, 5), |it| quantized::pool(it, "GlobalAveragePool")),
    Definition::new("QLinearLeakyRelu", (4, 5), |it| quantized::around(it, "LeakyRelu", 1)),
    Definition::new("QLinearMul", (7, 8), |it| quantized::around(it, "Mul", 2)),
    Definition::new("QLinearSigmoid", (4, 5), |it| quantized::around(it, "Sigmoid", 1)),
    Definition::new("QLinearSoftmax", (4, 5), quantized::softmax),
    Definition::new("QuantizeLinear", (2, 3), quantized::quantize),
    Definition::new("QuickGelu", (1, 1), activation::quick_gelu),
    Definition::new("RotaryEmbedding", (4, 4), attention::rotary),
    Definition::new("SkipGroupNorm", (4, 5), normalization::group),
    Definition::new("SkipLayerNormalization", (3, 5), |it| normalization::skip(it, true)),
    Definition::new("SkipSimplifiedLayerNormalization", (3, 4), |it| normalization::skip(it, false)),
    Definition::new("Tokenizer", (1, 1), crate::text::tokenizer::Tokenizer::build),
    Definition::new("TransposeMatMul", (2, 2), products::matmul),
];

/// What ONNX Runtime writes in ONNX's own domain, although the standard does not have it.
pub(crate) const STRAYS: &[Definition] =
    &[Definition::new("SimplifiedLayerNormalization", (2, 2), normalization::simplified)];

/// What these operators are drawn with, beside standard ones.
pub(crate) const PARTS: &[Definition] = &[
    Definition::new("CacheRows", (3, 4), |_| Ok(Box::new(group_query::CacheRows))),
    Definition::new("JoinBlocks", (2, 3), blocks::JoinBlocks::build),
];

pub(crate) fn op(name: &str) -> Op {
    Op { domain: DOMAIN.to_owned(), ..Op::new(name) }
}
