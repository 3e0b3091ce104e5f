//! The outputs of classical models, whose declared types are not those that their operators give.

use std::collections::HashSet;

use millrace_ir::DType;
use millrace_ops::ml::DOMAIN;

use super::proto;
use crate::written::Body;

/// scikit-learn's exporter declares FP64 for trees that take it, although their operator is defined to give FP32.
pub(super) fn keep_declared_fp64(body: &mut Body) {
    let wide: HashSet<_> =
        body.outputs.iter().filter(|port| port.dtype == Some(DType::F64)).map(|it| &it.name).collect();
    for node in body.nodes.iter_mut().filter(|node| node.op.domain == DOMAIN && node.op.name == "TreeEnsembleRegressor")
    {
        if node.outputs.iter().flatten().any(|name| wide.contains(name)) {
            node.op.set("$fp64", true);
        }
    }
}

/// The values that `ZipMap` makes. They are declared as maps, which the protocol cannot carry, and stay tensors.
pub(super) fn zipped(graph: &proto::Graph) -> HashSet<&str> {
    let mut found = HashSet::new();
    for node in &graph.nodes {
        let copies = node.op_type == "Identity" && node.inputs.first().is_some_and(|it| found.contains(it.as_str()));
        if copies || (node.domain == DOMAIN && node.op_type == "ZipMap") {
            found.extend(node.outputs.iter().map(String::as_str));
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use crate::onnx::testing::*;
    use crate::testing::refusal;

    #[test]
    fn a_map_is_served_as_a_tensor_in_the_opsets_that_are_known() {
        let import = |version| {
            let mut root = graph(&["x"], [node("z = ai.onnx.ml.ZipMap(x)", []), node("y = Identity(z)", [])], &["y"]);
            root.outputs[0].value_type = Some(Type { map: Some(Unread {}), ..Type::default() });
            let mut model = model(root, []);
            model.opsets.push(Opset { domain: "ai.onnx.ml".into(), version });
            crate::import(encode(&model), &BTreeMap::new())
        };
        assert_eq!(import(5).unwrap().outputs[0].dtype, None);
        assert!(refusal(import(6)).contains("opset 6 of ai.onnx.ml is not supported"));
    }
}
