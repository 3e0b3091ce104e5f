//! Damaged programs are refused or give a sound graph. None panics.

use bytes::Bytes;
use fastrand::Rng;
use millrace_ir::{ErrorKind, Graph, Program};

use crate::onnx::testing::{self as onnx, Attribute, SparseTensor, Tensor, block, graph, int, node, tensor};
use crate::testing::{import_with, manual_examples, manual_files};

/// A file with a little of everything that the reader takes.
fn onnx_sample(opset: i64) -> Bytes {
    let ints = |name| Attribute { ints: vec![0, 1], ..onnx::attribute(name) };
    let branch = |name, op| block(name, graph(&[], [node(op, [])], &["n"]));
    let choice = node("m = If(c)", [branch("then_branch", "n = f.F(h)"), branch("else_branch", "n = Add(x,w)")]);
    let nodes = [
        node("y = Loop(k,,t)", [block("body", graph(&["i", "c", "h"], [choice], &["c", "m"]))]),
        node("k = Constant()", [onnx::value(Tensor { int32_data: vec![1, 2], ..tensor(3, &[2]) })]),
        node("t = f.F(p)", [int("at", 1)]),
        node("p = Pad(r)", [ints("pads"), int("value", 1)]),
        node("r = Resize(d,w)", []),
        node("d,u = Dropout(o)", []),
        node("o = OneHot(x,e,s)", []),
    ];
    let mut root = graph(&["x"], nodes, &["y", "u"]);
    let weights = Tensor { raw_data: Bytes::from_static(&[0, 0, 128, 63]), ..tensor(1, &[1]) };
    root.initializers = vec![weights, onnx::external("e", &[("location", "e"), ("offset", "1")])];
    let values = Some(Tensor { name: "s".into(), string_data: vec!["a".into()], ..tensor(8, &[1]) });
    let indices = Some(Tensor { int64_data: vec![1, 0], ..tensor(7, &[1, 2]) });
    root.sparse_initializers = vec![SparseTensor { values, indices, dims: vec![2, 2] }];
    let function = onnx::function("r = F(a)", [node("r = Softmax(a)", [onnx::reference("axis", "at")])]);
    onnx::encode(&onnx::Model { opsets: onnx::opset(opset), ..onnx::model(root, [function]) })
}

fn mutate(file: &[u8], rng: &mut Rng) -> Bytes {
    let mut bytes = file.to_vec();
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(..bytes.len());
        match rng.u8(..12) {
            0 => bytes.truncate(at + 1),
            1 => bytes.insert(at, rng.u8(..)),
            2 if bytes.len() > 1 => _ = bytes.remove(at),
            3 => bytes[at] = rng.u8(..),
            4..8 => bytes[at] ^= 1 << rng.u8(..8),
            _ => bytes[at] = file[rng.usize(..file.len())],
        }
    }
    bytes.into()
}

/// Every value is made once and before it is read, and every block is closed.
fn check_graph(graph: &Graph, program: &Program) {
    let constants = graph.values.iter().map(|value| value.constant);
    let mut made: Vec<_> =
        constants.map(|id| id.map(|id| program.literals[id.index()].to_tensor().unwrap()).is_some()).collect();
    graph.inputs.iter().for_each(|id| assert!(!std::mem::replace(&mut made[id.index()], true)));
    for node in &graph.nodes {
        assert!(node.operands().all(|id| made[id.index()]));
        node.outputs.iter().for_each(|id| assert!(!std::mem::replace(&mut made[id.index()], true)));
        for block in &node.blocks {
            assert_eq!(block.inputs.len() + usize::from(node.op.is("If")), node.inputs.len());
            check_graph(block, program);
        }
    }
    assert!(made.iter().all(|made| *made));
}

#[test]
fn mutated_programs_never_panic() {
    let files = [manual_files(), vec![("e", Bytes::from_static(&[1, 2, 3]))]].concat();
    let mut rng = Rng::with_seed(7);
    for sample in [onnx_sample(9), onnx_sample(10)].into_iter().chain(manual_examples().map(Bytes::from)) {
        import_with(sample.clone(), &files).unwrap();
        let mut imported = 0;
        for _ in 0..4000 {
            match import_with(mutate(&sample, &mut rng), &files) {
                Ok(program) => {
                    check_graph(&program.graph, &program);
                    imported += 1;
                }
                Err(error) => assert!(matches!(error.kind, ErrorKind::InvalidProgram | ErrorKind::Unsupported)),
            }
        }
        assert!(imported > 20, "only {imported} mutants got through the reader");
    }
}
