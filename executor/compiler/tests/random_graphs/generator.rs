//! Draws a valid program and unequal requests for it.
//!
//! Each piece is evaluated as it is added, so the next one knows the real shapes that it may read.

use std::fmt::{self, Display};

use fastrand::Rng;
use millrace_ir::Tensor;
use millrace_testing::{Source, noise, run};
use serde_json::json;

use crate::pieces::{CONTROL_PIECES, DISCONTINUOUS_PIECES, PIECES};

const SIZES: [usize; 14] = [1, 1, 2, 2, 3, 4, 4, 5, 8, 13, 16, 17, 32, 50];
const REQUESTS: usize = 4;
/// Larger numbers would magnify rounding beyond the tolerance of the comparison.
const LARGEST_NUMBER: f32 = 20.0;

pub type Inputs = Vec<(&'static str, Tensor)>;

pub struct RandomProgram {
    pub source: Source,
    pub outputs: Vec<String>,
    pub requests: Vec<Inputs>,
}

#[derive(Clone)]
struct Value {
    name: String,
    /// By request.
    tensors: Vec<Tensor>,
    /// An input or a written constant, which is the same however the program is compiled.
    is_exact: bool,
}

impl Value {
    /// For each request, the sizes that the two values have on each axis, from the last.
    fn paired_sizes<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (&'a usize, &'a usize)> {
        self.tensors.iter().zip(&other.tensors).flat_map(|(a, b)| a.shape().iter().rev().zip(b.shape().iter().rev()))
    }

    fn has_shape_of(&self, other: &Self) -> bool {
        self.tensors.iter().zip(&other.tensors).all(|(a, b)| a.shape() == b.shape())
    }

    /// The shape of a constant that broadcasts against this value in every request.
    fn constant_shape(&self) -> Vec<usize> {
        let is_fixed = |axis, size| self.tensors.iter().all(|tensor| tensor.shape().get(axis) == Some(&size));
        let sizes = self.tensors[0].shape().iter().enumerate();
        sizes.map(|(axis, &size)| if is_fixed(axis, size) { size } else { 1 }).collect()
    }
}

struct Generator<'a> {
    rng: &'a mut Rng,
    most_elements: usize,
    values: Vec<Value>,
    /// By request, the input `at`.
    indices: Vec<Tensor>,
}

impl RandomProgram {
    /// `most_elements` roughly bounds one row of the input.
    pub fn new(rng: &mut Rng, most_elements: usize) -> Self {
        let (declared, x) = input(rng, most_elements);
        let indices = (0..REQUESTS).map(|_| Tensor::vector((0..rng.usize(1..3)).map(|_| rng.i64(-1..1)).collect()));
        let mut generator = Generator { indices: indices.collect(), rng, most_elements, values: Vec::new() };
        let mut source = Source::new(&format!("x:FP32[{declared}] at:INT64[count] row:INT64[]"), "");
        // This fails part way for a request whose `row` is out of range, while its neighbours go on.
        source = source.weights("table", &[2, 3]).ops("looked_up = Gather table row");
        generator.add_roots(&mut source, x.clone());

        let mut inner = vec!["looked_up".to_owned()];
        for index in 0..generator.rng.usize(1..12) {
            let Some(piece) = (0..20).find_map(|_| generator.piece(&format!("v{index}"))) else { continue };
            for list in ["constants", "ops"] {
                source.0[list].as_array_mut().unwrap().extend(piece.0[list].as_array().unwrap().clone());
            }
            let made = piece.0["ops"].as_array().unwrap().iter().map(|op| op["outputs"][0].as_str().unwrap().into());
            inner.extend(made.filter(|name: &String| !name.ends_with('y')));
        }
        // Every value that nothing reads is an output. So are some others, which no pattern may then swallow.
        let (text, rng) = (source.0["ops"].to_string(), generator.rng);
        let is_unread = |name: &String| text.matches(&format!("\"{name}\"")).count() <= 1;
        let made = generator.values.into_iter().filter(|value| !value.is_exact).map(|value| value.name);
        let mut outputs: Vec<_> = made.filter(|name| is_unread(name) || rng.u8(..8) == 0).collect();
        let is_alone = outputs.is_empty();
        outputs.extend(inner.into_iter().filter(|name| rng.u8(..if name == "looked_up" { 3 } else { 10 }) == 0));
        outputs.extend(is_alone.then(|| "x".to_owned()));
        source.0["outputs"] = json!(outputs);

        let request = |(x, at)| vec![("x", x), ("at", at), ("row", Tensor::scalar([0i64, 1, 1, 2][rng.usize(..4)]))];
        Self { source, outputs, requests: x.tensors.into_iter().zip(generator.indices).map(request).collect() }
    }
}

/// One line a node, with only the shapes of all but the smallest constants.
impl Display for RandomProgram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |name: &str| self.source.0[name].as_array().unwrap();
        let shown = |name: &serde_json::Value| match list("constants").iter().find(|it| it["name"] == *name) {
            Some(constant) if constant["datatype"] == "INT64" => constant["data"].to_string(),
            Some(constant) => format!("{name}{}", constant["shape"]),
            None => name.to_string(),
        };
        writeln!(f, "{} -> {:?}", list("inputs")[0], self.outputs)?;
        list("ops").iter().try_for_each(|op| {
            let inputs: Vec<_> = op["inputs"].as_array().unwrap().iter().map(shown).collect();
            writeln!(f, "  {} = {} {} {}", op["outputs"], op["op"], inputs.join(" "), op["attributes"])
        })
    }
}

/// The input's declared shape, and its tensors. Neighbouring requests often agree on the length, so that they merge.
fn input(rng: &mut Rng, most_elements: usize) -> (String, Value) {
    let rank = rng.choice([1, 2, 2, 3, 3, 4, 4, 4]).unwrap();
    let sizes = loop {
        let sizes: Vec<_> = (0..rank).map(|axis| if axis == 0 { rng.usize(1..3) } else { size(rng) }).collect();
        if sizes.iter().product::<usize>() <= most_elements {
            break sizes;
        }
    };
    let (has_batch, length_axis) = (rng.u8(..4) > 0, rng.usize(1..6));
    let declared = sizes.iter().enumerate().map(|(axis, size)| match axis {
        0 if has_batch => "n".to_owned(),
        _ if axis == length_axis => "length".to_owned(),
        _ => size.to_string(),
    });
    let tensor = |_| {
        let mut shape = sizes.clone();
        if has_batch {
            shape[0] = if rng.u8(..24) == 0 { 0 } else { rng.usize(1..4) };
        }
        if length_axis < rank && rng.bool() {
            shape[length_axis] = rng.usize(1..=sizes[length_axis] + 2);
        }
        noise(&shape, rng.u64(..))
    };
    let value = Value { name: "x".into(), tensors: (0..REQUESTS).map(tensor).collect(), is_exact: true };
    (declared.collect::<Vec<_>>().join(","), value)
}

fn size(rng: &mut Rng) -> usize {
    rng.choice(SIZES).unwrap()
}

fn listed(sizes: &[usize]) -> String {
    sizes.iter().map(usize::to_string).collect::<Vec<_>>().join(",")
}

/// Replaces each `open`, `close` and the text between them.
fn replace_between(text: &str, [open, close]: [char; 2], mut with: impl FnMut(&str) -> String) -> String {
    let mut parts = text.split(open);
    let first = parts.next().unwrap().to_owned();
    parts.fold(first, |done, part| {
        let (inside, after) = part.split_once(close).unwrap();
        done + &with(inside) + after
    })
}

impl Generator<'_> {
    /// Starts with the input and two constants like it, so that pieces also read constants alone.
    fn add_roots(&mut self, source: &mut Source, x: Value) {
        for name in ["root0", "root1"] {
            let mut shape = x.constant_shape();
            if self.rng.u8(..3) == 0 {
                shape[0] = self.rng.usize(2..9);
            }
            let tensor = noise(&shape, self.rng.u64(..));
            source.constant(name, "FP32", &shape, json!(tensor.data::<f32>()));
            self.values.push(Value { name: name.into(), tensors: vec![tensor; REQUESTS], is_exact: true });
        }
        self.values.push(x);
    }

    /// Mostly a recent one, so that chains form.
    fn pick(&mut self, fits: impl Fn(&Value) -> bool) -> Value {
        let fitting: Vec<_> = self.values.iter().rev().filter(|value| fits(value)).collect();
        let reach = self.rng.choice([1, 2, usize::MAX]).unwrap();
        fitting[self.rng.usize(..fitting.len().min(reach))].clone()
    }

    /// Tries a piece, and keeps its value if it evaluates to modest numbers for every request.
    fn piece(&mut self, prefix: &str) -> Option<Source> {
        let choice = self.rng.usize(..PIECES.len() + DISCONTINUOUS_PIECES.len() + CONTROL_PIECES.len());
        let control = choice.checked_sub(PIECES.len() + DISCONTINUOUS_PIECES.len()).map(|at| &CONTROL_PIECES[at]);
        let ops = control.map_or_else(|| [PIECES, DISCONTINUOUS_PIECES].concat()[choice], |control| control.ops);
        let a = self.pick(|value| value.is_exact || !DISCONTINUOUS_PIECES.contains(&ops));
        let s = self.pick(|value| value.has_shape_of(&a));
        let b = self.pick(|value| value.paired_sizes(&a).all(|(&b, &a)| a == b || a == 1 || b == 1));

        let mut source = Source::new("at:INT64[count]", &format!("{prefix}y"));
        let words = self.words([&a, &s, &b], prefix);
        let mut expand = |source: &mut Source, text: &str| self.expand(source, text, &words, prefix);
        let blocks = control.map_or(&[][..], |control| control.blocks).iter().map(|block| {
            let [inputs, outputs, ops] = [block.inputs, block.outputs, block.ops].map(|it| expand(&mut source, it));
            (block.name, Source::new(&inputs, &outputs).ops(&ops))
        });
        let (blocks, ops): (Vec<_>, _) = (blocks.collect(), expand(&mut source, ops));
        let piece = blocks.into_iter().fold(source.ops(&ops), |source, (name, block)| source.block(name, block));

        let mut read = vec![a, s, b];
        read.sort_by(|a, b| a.name.cmp(&b.name));
        read.dedup_by(|a, b| a.name == b.name);
        let tensors = self.evaluate(piece.clone(), &read)?;
        self.values.push(Value { name: format!("{prefix}y"), tensors, is_exact: false });
        Some(piece)
    }

    fn evaluate(&self, mut piece: Source, read: &[Value]) -> Option<Vec<Tensor>> {
        for Value { name, tensors, .. } in read {
            let input = json!({"name": name, "datatype": "FP32", "shape": vec![-1; tensors[0].shape().len()]});
            piece.0["inputs"].as_array_mut().unwrap().push(input);
        }
        let model = piece.oracle().ok()?;
        let evaluate = |request: usize| {
            let operands = read.iter().map(|value| (value.name.as_str(), value.tensors[request].clone()));
            let inputs: Vec<_> = operands.chain([("at", self.indices[request].clone())]).collect();
            let result = run(&model, &inputs, &[]).ok()?.remove(0);
            let (elements, rank) = (result.data::<f32>(), result.shape().len());
            let is_modest = elements.iter().all(|element| element.abs() <= LARGEST_NUMBER);
            (is_modest && elements.len() <= 8 * self.most_elements && (1..=5).contains(&rank)).then_some(result)
        };
        (0..REQUESTS).map(evaluate).collect()
    }

    /// What a piece's words stand for.
    fn words(&mut self, [a, s, b]: [&Value; 3], prefix: &str) -> Vec<(&'static str, String)> {
        let (shape, rng) = (a.tensors[0].shape(), &mut *self.rng);
        let (axis, mut perm): (_, Vec<_>) = (rng.usize(..shape.len()), (0..shape.len()).collect());
        rng.shuffle(&mut perm);
        let size_at = |axis: usize| shape.get(axis).unwrap_or(&1).to_string();
        let stretched = a.constant_shape().into_iter().skip(rng.usize(..shape.len()));
        let stretched: Vec<_> = stretched.map(|size| if rng.u8(..3) == 0 { 1 } else { size }).collect();
        let b = if rng.bool() { b.name.clone() } else { format!("<{}>", listed(&stretched)) };
        vec![
            ("$a ", format!("{} ", a.name)),
            ("$s ", format!("{} ", s.name)),
            ("$b ", format!("{b} ")),
            ("$", prefix.to_owned()),
            ("{axis}", axis.to_string()),
            ("{perm}", format!("[{}]", listed(&perm))),
            ("{channels}", size_at(1)),
            ("{last}", size_at(shape.len() - 1)),
            ("{rows}", size_at(shape.len().saturating_sub(2))),
            ("{j}", size(rng).to_string()),
            ("{k}", size(rng).to_string()),
        ]
    }

    /// Turns a piece's text into plain nodes. Its constants, and the nodes that compute them, go to `source`.
    fn expand(&mut self, source: &mut Source, text: &str, words: &[(&str, String)], prefix: &str) -> String {
        let choose = |choices: &str| self.rng.choice(choices.split('|').collect::<Vec<_>>()).unwrap().to_owned();
        let text = replace_between(text, ['(', ')'], choose).replace(';', " ;") + " ";
        let text = words.iter().fold(text, |text, (word, meaning)| text.replace(word, meaning));
        replace_between(&text.replace("u8<", "<u8"), ['<', '>'], |inside| {
            let name = format!("{prefix}w{}", source.0["constants"].as_array().unwrap().len());
            let shape = inside.trim_start_matches("u8").split_terminator(',').map(|size| size.parse().unwrap());
            let shape: Vec<_> = shape.collect();
            if inside.starts_with("u8") {
                let bytes: Vec<_> = (0..shape.iter().product()).map(|_: usize| self.rng.u8(..)).collect();
                source.constant(&name, "UINT8", &shape, json!(bytes));
                return name;
            }
            self.weights(source, name, &shape)
        })
    }

    /// Adds weights that keep sums near 1, and gives their name.
    fn weights(&mut self, source: &mut Source, name: String, shape: &[usize]) -> String {
        let mut add = |name: &str, shape: &[usize], rng: &mut Rng| {
            let summed = if let [depth, _] = shape { *depth } else { shape[1..].iter().product() };
            let scale = 1.5 / (summed.max(1) as f32).sqrt();
            let elements = noise(shape, rng.u64(..)).data::<f32>().iter().map(|it| it * scale).collect::<Vec<_>>();
            source.constant(name, "FP32", shape, json!(elements));
        };
        let node = match (self.rng.u8(..12), shape) {
            (0, &[rows, columns]) => {
                add(&format!("{name}l"), &[rows, 3], self.rng);
                add(&format!("{name}r"), &[3, columns], self.rng);
                format!("MatMul {name}l {name}r")
            }
            (choice @ 0..4, _) => {
                add(&name, shape, self.rng);
                format!("{} {name}", ["Neg", "Tanh", "Softmax", "Softsign"][choice as usize])
            }
            _ => {
                add(&name, shape, self.rng);
                return name;
            }
        };
        *source = source.clone().ops(&format!("{name}c = {node}"));
        name + "c"
    }
}
