//! `Scan` in opset 8, where every operand had a batch axis. It becomes a scan over the batch around today's.

use millrace_ir::{Op, Result, bail, ensure};

use super::{NEWEST_OPSET, Rewrite};
use crate::written::{Body, Name, Node};

pub(super) fn upgrade(node: &mut Rewrite<'_, '_>) -> Result<()> {
    let Some(scanned) = node.node.op.int("num_scan_inputs") else { bail!("Scan needs attribute 'num_scan_inputs'") };
    let operands = node.node.inputs.len() as i64 - 1;
    ensure!(
        (1..=operands).contains(&scanned),
        "num_scan_inputs is {scanned}, but {operands} inputs follow the lengths"
    );
    let states = (operands - scanned) as usize;
    if let Some(directions) = node.take_ints("directions")? {
        node.node.op.set("scan_input_directions", directions);
    }
    let has_lengths = node.input(0).is_some();
    if !has_lengths {
        node.node.inputs.remove(0);
    }

    // Until this is swapped back, what is added goes into the new body.
    let outer = std::mem::take(node.body);
    let samples: Vec<_> = (0..node.node.inputs.len()).map(|_| node.new_name("sample")).collect();
    let mut inputs = samples[usize::from(has_lengths)..].to_vec();
    let pads = has_lengths.then(|| shorten(node, &samples[0], &mut inputs[states..]));
    let mut outputs: Vec<_> = (0..node.node.outputs.len()).map(|_| node.new_name("result")).collect();
    let over_batch = Op::new("Scan").with("num_scan_inputs", samples.len() as i64);
    let inner = Node {
        origin: node.node.origin.clone(),
        op: std::mem::replace(&mut node.node.op, over_batch),
        opset: Some(NEWEST_OPSET),
        inputs: inputs.into_iter().map(Some).collect(),
        outputs: outputs.iter().cloned().map(Some).collect(),
        blocks: std::mem::take(&mut node.node.blocks),
        at: node.node.at,
    };
    node.body.nodes.push(inner);
    if let Some(pads) = pads {
        let time = node.list(&[0]);
        for output in outputs.iter_mut().skip(states) {
            let operands = vec![Some(output.clone()), Some(pads.clone()), None, Some(time.clone())];
            *output = node.compute("padded", Op::new("Pad"), operands);
        }
    }
    let [inputs, outputs] = [samples, outputs].map(|names| names.into_iter().map(|name| node.port(name)).collect());
    let body = Body { inputs, outputs, ..std::mem::replace(node.body, outer) };
    node.node.blocks = vec![("body".to_owned(), body)];
    Ok(())
}

/// Cuts one sample's sequences to its length, and gives the pads that restore it.
fn shorten(node: &mut Rewrite<'_, '_>, length: &Name, sequences: &mut [Name]) -> Name {
    let (zero, longest) = (node.list(&[0]), node.sizes(&sequences[0], 0..1));
    let length = node.apply("Unsqueeze", [length, &zero]);
    let rest = node.apply("Sub", [&longest, &length]);
    let parts = node.join(&[&length, &rest]);
    // Unlike `Slice`, `Split` refuses a length that is out of range.
    for sequence in sequences {
        let used = node.new_name("used");
        let mut split = node.part(Op::new("Split"), vec![Some(sequence.clone()), Some(parts.clone())], used.clone());
        split.outputs.push(None);
        node.body.nodes.push(split);
        *sequence = used;
    }
    node.join(&[&zero, &rest])
}
