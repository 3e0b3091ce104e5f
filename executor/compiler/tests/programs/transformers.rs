//! Small transformers, in the spellings of several exporters.

use fastrand::Rng;
use millrace_ir::Tensor;
use millrace_testing::{Source, noise};

pub const LAYERS: usize = 2;
const DEPTH: usize = 4;

/// How Q, K and V come from their matrices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Projection {
    Apart,
    Split,
    Sliced,
    /// `[.., 3, heads, depth]`.
    Stacked,
    /// `[.., heads, 3 * depth]`.
    Interleaved,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scores {
    Plain,
    /// Heads share an axis with the batch.
    Flat,
    Einsum,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mlp {
    Plain,
    Gated,
    JoinedGate,
}

#[derive(Clone, Copy, Debug)]
pub struct Transformer {
    pub heads: usize,
    /// Query heads to a head of keys.
    pub group: usize,
    pub hidden: usize,
    pub vocabulary: usize,
    pub projection: Projection,
    pub scores: Scores,
    pub mlp: Mlp,
    pub rotary: bool,
    pub cached: bool,
    pub tied: bool,
    pub rms: bool,
}

impl Transformer {
    pub const PLAIN: Self = Self {
        heads: 6,
        group: 1,
        hidden: 48,
        vocabulary: 101,
        projection: Projection::Apart,
        scores: Scores::Plain,
        mlp: Mlp::Plain,
        rotary: false,
        cached: false,
        tied: true,
        rms: false,
    };

    /// One whose heads of keys and whose width divide by `ranks`.
    pub fn random(rng: &mut Rng, ranks: usize) -> Self {
        use Projection::{Apart, Interleaved, Sliced, Split, Stacked};
        let projection = rng.choice([Apart, Split, Sliced, Stacked, Interleaved]).unwrap();
        let group = if matches!(projection, Stacked | Interleaved) { 1 } else { rng.usize(1..3) };
        let heads = ranks * group * if ranks * group > 3 { 1 } else { rng.usize(1..3) };
        Self {
            heads,
            group,
            hidden: heads * DEPTH * 2,
            vocabulary: rng.usize(100..110),
            projection,
            scores: rng.choice([Scores::Plain, Scores::Flat, Scores::Einsum]).unwrap(),
            mlp: rng.choice([Mlp::Plain, Mlp::Gated, Mlp::JoinedGate]).unwrap(),
            rotary: rng.bool(),
            cached: rng.bool(),
            tied: rng.bool(),
            rms: rng.bool(),
        }
    }

    fn caches(self) -> impl Iterator<Item = String> {
        (0..LAYERS).filter(move |_| self.cached).flat_map(|layer| ["k", "v"].map(|part| format!("l{layer}{part}")))
    }

    pub fn source(self) -> Source {
        let (width, keys) = (self.heads * DEPTH, self.heads / self.group);
        let pasts: Vec<_> = self.caches().map(|name| format!("{name}past:FP32[n,{keys},past,{DEPTH}]")).collect();
        let presents: Vec<_> = self.caches().map(|name| format!("{name}all")).collect();
        let inputs =
            format!("ids:INT64[n,length] mask:FP32[n,1,1,total] angle:FP32[length,{DEPTH}] {}", pasts.join(" "));
        let mut source = Source::new(&inputs, &format!("logits {}", presents.join(" ")))
            .weights("table", &[self.vocabulary, width])
            .weights("gain", &[width])
            .ops("x0 = Gather table ids; cos = Cos angle; sin = Sin angle")
            .ops("n = Shape ids end=1; length = Shape ids start=1");
        for layer in 0..LAYERS {
            let mut writer = Writer { model: self, source, prefix: format!("l{layer}") };
            writer.norm("$a", &format!("x{layer}"));
            writer.attention();
            writer.ops(&format!("$h = Add $out x{layer}"));
            writer.norm("$b", "$h");
            writer.mlp();
            writer.ops(&format!("x{} = Add $h $down", layer + 1));
            source = writer.source;
        }
        let source = source.ops(&format!("last = LayerNormalization x{LAYERS} gain"));
        match self.tied {
            true => source.ops("head = Transpose table; logits = MatMul last head"),
            false => source.weights("head", &[width, self.vocabulary]).ops("logits = MatMul last head"),
        }
    }

    pub fn inputs(self, rng: &mut Rng) -> Vec<(String, Tensor)> {
        let (n, length, past) = (rng.usize(1..3), rng.usize(1..4), if self.cached { rng.usize(..3) } else { 0 });
        let ids = (0..n * length).map(|_| rng.i64(-(self.vocabulary as i64)..self.vocabulary as i64)).collect();
        let mut inputs = vec![
            ("ids".to_owned(), Tensor::from_vec(vec![n, length], ids)),
            ("mask".to_owned(), noise(&[n, 1, 1, past + length], 1)),
            ("angle".to_owned(), noise(&[length, DEPTH], 2)),
        ];
        let shape = [n, self.heads / self.group, past, DEPTH];
        inputs.extend(self.caches().map(|name| (name + "past", noise(&shape, rng.u64(..)))));
        inputs
    }
}

/// Writes one layer. Names with `$` are its own.
struct Writer {
    model: Transformer,
    source: Source,
    prefix: String,
}

impl Writer {
    fn ops(&mut self, text: &str) {
        self.source = std::mem::replace(&mut self.source, Source::new("", "")).ops(&text.replace('$', &self.prefix));
    }

    fn linear(&mut self, y: &str, x: &str, depth: usize, columns: usize) {
        let name = y.replace('$', &self.prefix);
        let source = std::mem::replace(&mut self.source, Source::new("", ""));
        self.source = source.weights(&format!("{name}w"), &[depth, columns]).weights(&format!("{name}b"), &[columns]);
        self.ops(&format!("{y}p = MatMul {x} {y}w; {y} = Add {y}p {y}b"));
    }

    fn norm(&mut self, y: &str, x: &str) {
        self.ops(&match self.model.rms {
            true => format!(
                "{y}2 = Pow {x} 2; {y}m = ReduceMean {y}2 [-1]; {y}e = Add {y}m 0.1; {y}r = Sqrt {y}e; \
                 {y}n = Div {x} {y}r; {y} = Mul {y}n gain"
            ),
            false => format!("{y} = LayerNormalization {x} gain"),
        });
    }

    /// Makes `$q4`, `$k4` and `$v4`, shaped `[n, length, heads, depth]`.
    fn project(&mut self) {
        let Transformer { heads, group, projection, .. } = self.model;
        let (width, narrow) = (heads * DEPTH, heads / group * DEPTH);
        if projection != Projection::Apart {
            self.linear("$j", "$a", width, width + 2 * narrow);
        }
        match projection {
            Projection::Apart => {
                for (y, columns) in [("$q", width), ("$k", narrow), ("$v", narrow)] {
                    self.linear(y, "$a", width, columns);
                }
            }
            Projection::Split => self.ops(&format!("$q,$k,$v = Split $j [{width},{narrow},{narrow}] axis=2")),
            Projection::Sliced => self.ops(&format!(
                "$q = Slice $j [0] [{width}] [2]; $k = Slice $j [{width}] [-{narrow}] [-1]; $v = Slice $j [-{narrow}] [999] [2]"
            )),
            Projection::Stacked => {
                self.ops(&format!("$j5 = Reshape $j [0,0,3,{heads},-1]"));
                return self.ops("$q4 = Gather $j5 #0 axis=2; $k4 = Gather $j5 #1 axis=2; $v4 = Gather $j5 #2 axis=2");
            }
            Projection::Interleaved => {
                return self.ops(&format!("$j4 = Reshape $j [0,0,{heads},-1]; $q4,$k4,$v4 = Split $j4 axis=3 num_outputs=3"));
            }
        }
        self.ops(&format!("$parted = Concat n length [-1,{DEPTH}] axis=0"));
        self.ops("$q4 = Reshape $q $parted; $k4 = Reshape $k $parted; $v4 = Reshape $v $parted");
    }

    fn attention(&mut self) {
        let Transformer { heads, group, rotary, cached, scores, .. } = self.model;
        self.project();
        for x in ["$q", "$k", "$v"] {
            self.ops(&format!("{x}t = Transpose {x}4 perm=[0,2,1,3]"));
            self.ops(&match rotary && x != "$v" {
                true => format!(
                    "{x}lo = Slice {x}t [0] [2] [3]; {x}hi = Slice {x}t [2] [4] [3]; {x}ne = Neg {x}hi; \
                     {x}ro = Concat {x}ne {x}lo axis=-1; {x}c = Mul {x}t cos; {x}s = Mul {x}ro sin; {x}r = Add {x}c {x}s"
                ),
                false => format!("{x}r = Identity {x}t"),
            });
            let past = if cached && x != "$q" { format!("{x}past") } else { String::new() };
            self.ops(&format!("{x}all = Concat {past} {x}r axis=2"));
            self.ops(&match group > 1 && x != "$q" {
                true => format!(
                    "{x}u = Unsqueeze {x}all [2]; {x}e = Expand {x}u [1,{},{group},1,1]; {x}z = Shape {x}all start=2; \
                     {x}to = Concat n [{heads}] {x}z axis=0; {x}h = Reshape {x}e {x}to allowzero=1",
                    heads / group
                ),
                false => format!("{x}h = Identity {x}all"),
            });
        }
        match scores {
            Scores::Plain => self.ops(
                "$kk = Transpose $kh perm=[0,1,3,2]; $s = MatMul $qh $kk; $ss = Mul $s 0.1; $sm = Add $ss mask; \
                 $p = Softmax $sm; $o = MatMul $p $vh",
            ),
            Scores::Einsum => self.ops(
                "$s = Einsum $qh $kh equation=bhqd,bhkd->bhqk; $ss = Mul $s 0.1; $sm = Add $ss mask; \
                 $p = Softmax $sm; $o = Einsum $p $vh equation=...hqk,...hkd->...hqd",
            ),
            Scores::Flat => self.ops(&format!(
                "$nh = Mul n [{heads}]; $flat = Concat $nh [-1,{DEPTH}] axis=0; $q3 = Reshape $qh $flat; \
                 $k3 = Reshape $kh $flat; $v3 = Reshape $vh $flat; $kk = Transpose $k3 perm=[0,2,1]; \
                 $s = MatMul $q3 $kk; $ss = Mul $s 0.1; $p = Softmax $ss; $o3 = MatMul $p $v3; \
                 $back = Shape $qh; $o = Reshape $o3 $back"
            )),
        }
        self.ops("$ot = Transpose $o perm=[0,2,1,3]; $om = Reshape $ot [0,0,-1]");
        self.linear("$out", "$om", heads * DEPTH, heads * DEPTH);
    }

    fn mlp(&mut self) {
        let Transformer { heads, hidden, mlp, .. } = self.model;
        self.linear("$up", "$b", heads * DEPTH, if mlp == Mlp::JoinedGate { 2 * hidden } else { hidden });
        match mlp {
            Mlp::Plain => self.ops("$m = Gelu $up"),
            Mlp::Gated => {
                self.linear("$g", "$b", heads * DEPTH, hidden);
                self.ops("$gs = Sigmoid $g; $gg = Mul $g $gs; $m = Mul $gg $up");
            }
            Mlp::JoinedGate => self.ops("$g,$u = Split $up axis=-1 num_outputs=2; $gg = Tanh $g; $m = Mul $gg $u"),
        }
        self.linear("$down", "$m", hidden, heads * DEPTH);
    }
}
