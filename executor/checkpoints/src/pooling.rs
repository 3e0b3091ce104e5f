//! Adds the nodes that turn hidden states into an embedding, to a checkpoint's program or to any other.
//!
//! They have an input and an output of their own, which a request for the program's other outputs never touches.

use millrace_ir::{
    Axis, ConstId, DType, DeclaredOutput, Error, Op, Program, Result, Tensor, TensorSpec, ValueId, bail, ensure, heap,
};
use millrace_ops::Inferred;
use millrace_ops::composite::{Wire, draw_program};

use crate::Files;
use crate::config::Config;
use crate::modules::{Layer, Mode, Modules};
use crate::task::Choices;
use crate::weights::{WEIGHTS_FILE, Weights};

/// The added output: FP32 `[batch, width]`.
pub const EMBEDDING: &str = "millrace.embedding";
/// The added input: INT64 `[batch, sequence]`, with 1 for each token that is pooled and 0 for the others.
pub const POOLING_MASK: &str = "millrace.pooling_mask";

/// Optimum gives this output to a model that it exports with its modules.
const POOLED: &str = "sentence_embedding";
const HIDDEN: [&str; 2] = ["last_hidden_state", "token_embeddings"];

/// The output that an embedding is made from, if one has a name that says so.
pub(crate) fn pooled_output(outputs: &[&str]) -> Option<usize> {
    [POOLED].iter().chain(&HIDDEN).find_map(|name| outputs.iter().position(|output| output == name))
}

pub(crate) fn add_embedding(program: &mut Program, config: &Config, files: &Files, choices: Choices) -> Result<()> {
    let names: Vec<_> = program.outputs.iter().map(|output| output.name.as_str()).collect();
    let hidden = names.iter().position(|name| HIDDEN.contains(name));
    let is_pooled_here = choices.pooling.is_some() || choices.normalize == Some(false);
    let source = hidden.filter(|_| is_pooled_here).or(pooled_output(&names)).unwrap_or(0);
    let Some(DeclaredOutput { name, dtype, shape }) = program.outputs.get(source) else { bail!("there is no output") };
    let (dtype, rank) = (dtype.unwrap_or(DType::F32), shape.as_ref().map_or(2 + usize::from(name != POOLED), Vec::len));
    ensure!(
        dtype.is_float() && (rank == 3 || (rank == 2 && choices.pooling.is_none())),
        "the output '{name}' cannot be pooled: it must be floats of shape [batch, sequence, width]"
    );

    let Modules { mut modes, mut layers, .. } = Modules::read(files)?;
    if let Some(pooling) = choices.pooling {
        modes = vec![pooling.into()];
    } else if modes.is_empty() {
        let is_causal = config.architecture()?.is_some_and(|name| name.ends_with("ForCausalLM"));
        modes = vec![if is_causal { Mode::Last } else { Mode::Mean }];
    }
    if rank == 2 {
        ensure!(
            choices.normalize != Some(false),
            "settings: normalize cannot undo what the output '{name}' has had done"
        );
        layers.clear();
    }
    if let Some(normalize) = choices.normalize {
        layers.pop_if(|layer| matches!(layer, Layer::Normalize));
        layers.extend(normalize.then_some(Layer::Normalize));
    }

    if let Some(Layer::Dense { folder, inputs, .. }) = layers.iter().find(|layer| !matches!(layer, Layer::Normalize))
        && let Some(width) = config.optional_size(config.either("hidden_size", "dim"))?.map(|it| it * modes.len())
    {
        ensure!(*inputs == width, "{folder} takes vectors of {inputs} numbers, and the pooling gives {width}");
    }

    let axes: &[_] = if rank == 2 { &["batch", "width"] } else { &["batch", "sequence", "width"] };
    let inputs = vec![spec("hidden", dtype, axes), spec(POOLING_MASK, DType::I64, &["batch", "sequence"])];
    let head = draw_program(inputs, |trace| {
        trace.enter("millrace.pooling");
        let mut x = trace.operand(0)?.cast(DType::F32)?;
        if rank == 3 {
            let mask = trace.operand(1)?.cast(DType::F32)?;
            x = trace.concat(modes.iter().map(|&mode| pool(x, mask, mode)).collect::<Inferred<Vec<_>>>()?, 1)?;
        }
        Ok(vec![(EMBEDDING, layers.iter().try_fold(x, |x, layer| apply(layer, x, files))?)])
    })?;
    append(program, source, head);
    Ok(())
}

pub(crate) fn spec(name: &str, dtype: DType, axes: &[&str]) -> TensorSpec {
    let shape = Some(axes.iter().map(|&axis| Axis::Named(axis.into())).collect());
    TensorSpec { name: name.into(), dtype, shape, default: None }
}

/// All modes but one are a weighted sum of the tokens.
pub(crate) fn pool<'t>(hidden: Wire<'t>, mask: Wire<'t>, mode: Mode) -> Inferred<Wire<'t>> {
    let trace = hidden.trace;
    let total = |x: Wire<'t>| x.reduced("ReduceSum", 1)?.with_number("Max", 1e-9);
    let counts = || trace.apply(Op::new("CumSum"), [mask, trace.constant(Tensor::scalar(1i64))]);
    let the_token = |place| counts()?.with("Equal", place)?.cast(DType::F32)?.with("Mul", mask);
    let weights = match mode {
        Mode::Max => {
            let kept = mask.cast(DType::Bool)?.unsqueezed(&[2])?.select(hidden, hidden.number(f32::MIN)?)?;
            return trace.apply(Op::new("ReduceMax").with("keepdims", 0), [kept, trace.list(&[1])]);
        }
        Mode::Cls => the_token(mask.number(1)?)?,
        Mode::Last => the_token(total(mask)?)?,
        Mode::Mean => mask.with("Div", total(mask)?)?,
        Mode::MeanSqrt => mask.with("Div", total(mask)?.then(Op::new("Sqrt"))?)?,
        Mode::WeightedMean => {
            let places = trace.counting(&mask.shape()[1])?.cast(DType::F32)?.with_number("Add", 1)?;
            let weights = mask.with("Mul", places)?;
            weights.with("Div", total(weights)?)?
        }
    };
    weights.unsqueezed(&[1])?.with("MatMul", hidden)?.with("Squeeze", trace.list(&[1]))
}

pub(crate) fn apply<'t>(layer: &Layer, x: Wire<'t>, files: &Files) -> Inferred<Wire<'t>> {
    let parameter = |folder: &str, name: &str, shape: &[usize]| {
        let file = format!("{folder}/{WEIGHTS_FILE}");
        let literal = Weights::of_file(files, &file)?.rows(name, shape, 0..shape[0]);
        x.trace.literal(literal.map_err(|error: Error| error.within(&file))?).cast(DType::F32)
    };
    match *layer {
        Layer::Dense { ref folder, inputs, outputs, has_bias, ref activation, is_residual } => {
            let product = |name| x.with("MatMul", parameter(folder, name, &[outputs, inputs])?.transposed(&[1, 0])?);
            let bias = has_bias.then(|| parameter(folder, "linear.bias", &[outputs])).transpose()?;
            let sum = product("linear.weight")?.plus(bias)?;
            let result = activation.clone().map_or(Ok(sum), |activation| sum.then(activation))?;
            let residual = || if inputs == outputs { Ok(x) } else { product("residual.weight") };
            result.plus(is_residual.then(residual).transpose()?)
        }
        Layer::Norm { ref folder, width } => {
            let [scale, bias] = ["norm.weight", "norm.bias"].map(|name| parameter(folder, name, &[width]));
            x.trace.apply(Op::new("LayerNormalization"), [x, scale?, bias?])
        }
        Layer::Normalize => x.with("Div", x.reduced("ReduceL2", 1)?.with_number("Max", 1e-12)?),
    }
}

/// Feeds one of the program's outputs to the head's first input. Its output is added, as is any mask that it takes.
pub(crate) fn append(program: &mut Program, output: usize, mut head: Program) {
    let graph = &mut program.graph;
    let (first_constant, first_position) = (program.literals.len() as u32, graph.nodes.len() as u32);
    let hidden = (head.graph.inputs[0], graph.outputs[output]);
    let mut places = Vec::new();
    for (id, mut value) in (0..).map(ValueId).zip(head.graph.values) {
        value.constant = value.constant.map(|constant| ConstId(first_constant + constant.0));
        places.push(if id == hidden.0 { hidden.1 } else { graph.add_value(value) });
    }
    for mut node in head.graph.nodes {
        node.inputs.iter_mut().flatten().chain(&mut node.outputs).for_each(|id| *id = places[id.index()]);
        node.origins.iter_mut().for_each(|origin| origin.position += first_position);
        heap::push(&mut graph.nodes, node);
    }
    head.literals.into_iter().for_each(|literal| heap::push(&mut program.literals, literal));
    graph.outputs.push(places[head.graph.outputs[0].index()]);
    program.outputs.append(&mut head.outputs);
    let Some(mask) = head.graph.inputs.get(1) else { return };
    graph.inputs.push(places[mask.index()]);
    // With the tokens' own axes, the compiler knows that the mask is as long as they are.
    let tokens = program.inputs.iter().find(|input| input.name == "input_ids").and_then(|input| input.shape.clone());
    let shape = tokens.filter(|axes| axes.len() == 2).or(Some(vec![Axis::Free; 2]));
    program.inputs.push(TensorSpec { shape, ..head.inputs.remove(1) });
}
