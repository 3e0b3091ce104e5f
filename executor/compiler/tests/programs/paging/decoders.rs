//! Small decoders of two layers, in the forms that exporters write.

use millrace_testing::{Source, noise};
use serde_json::json;

pub const VOCABULARY: usize = 23;
pub const DEPTH: usize = 4;
/// The rows of every table of positions.
pub const CONTEXT: usize = 48;
pub const LAYERS: usize = 2;

/// Four heads of queries. In a layer's nodes, `@` stands for its number.
#[derive(Clone)]
pub struct Decoder {
    /// Besides the tokens and the past.
    pub inputs: &'static str,
    pub key_heads: usize,
    /// How the past declares its last axis.
    pub depth: &'static str,
    /// From `embedded`, `new`, `past`, `total`, `at` and `keys` to `x0`, and whatever attention needs.
    pub start: String,
    /// From `q@`, `k@` and `v@`, each `[batch, new, width]`, to `y@` and the present tensors.
    pub attention: String,
    pub head: String,
}

const HEADS: &str = "qs@ = Reshape q@ [0,0,-1,4]; ks@ = Reshape k@ [0,0,-1,4]; vs@ = Reshape v@ [0,0,-1,4];
    qh@ = Transpose qs@ perm=[0,2,1,3]; kh@ = Transpose ks@ perm=[0,2,1,3]; vh@ = Transpose vs@ perm=[0,2,1,3];";
const JOIN_HEADS: &str = "ot@ = Transpose o@ perm=[0,2,1,3]; y@ = Reshape ot@ [0,0,16];";
const CAUSAL: &str = "column = Unsqueeze at [1]; seen = LessOrEqual keys column;";
const PADDING: &str = "flags = Cast attention_mask to=9; real = Unsqueeze flags [1,2]; shown = And seen real;
    mask = Where shown 0.0 -3.4e38;";
const MASK_AND_POSITIONS: &str = "attention_mask:INT64[batch,total] position_ids:INT64[batch,new]";

impl Decoder {
    fn new(inputs: &'static str, key_heads: usize, start: String, attention: String) -> Self {
        Self { inputs, key_heads, depth: "4", start, attention, head: "logits = MatMul x2 head".into() }
    }

    /// Learned positions, and scores that are scaled, masked and guarded against NaN.
    pub fn gpt2() -> Self {
        let start = format!("{CAUSAL} {PADDING} placed = Gather places position_ids; x0 = Add embedded placed;");
        let attention = format!(
            "{HEADS} present.@.key = Concat past.@.key kh@ axis=-2; present.@.value = Concat past.@.value vh@ axis=-2;
             kt@ = Transpose present.@.key perm=[0,1,3,2]; s@ = MatMul qh@ kt@; scaled@ = Div s@ 2.0;
             masked@ = Add scaled@ mask; p@ = Softmax masked@ axis=-1; nan@ = IsNaN p@; w@ = Where nan@ 0.0 p@;
             o@ = MatMul w@ present.@.value; {JOIN_HEADS}"
        );
        Self::new(MASK_AND_POSITIONS, 4, start, attention)
    }

    /// Its causal mask is cut from a stored triangle, and its positions are counted from the padding mask.
    pub fn older_gpt2() -> Self {
        let counted = "sums = CumSum attention_mask #1; counted = Sub sums #1; from = Unsqueeze past [0];
            to = Unsqueeze total [0]; position_ids = Slice counted from to [1];";
        let cut = "rows = Slice triangle from to [0]; seen = Slice rows [0] to [1];";
        let decoder = Self { inputs: "attention_mask:INT64[batch,total]", ..Self::gpt2() };
        decoder.with(CAUSAL, &format!("{counted} {cut}")).with("Add scaled@ mask", "Where shown scaled@ -10000.0")
    }

    /// Rotary angles that are computed, and keys and values that are repeated for each head of a group.
    pub fn llama() -> Self {
        let start = format!(
            "{CAUSAL} {PADDING} x0 = Identity embedded; place = Unsqueeze position_ids [1]; turn = Cast place to=1;
             turns = MatMul frequencies turn; half = Transpose turns perm=[0,2,1]; angles = Concat half half axis=-1;
             wide = Unsqueeze angles [1]; cos = Cos wide; sin = Sin wide;"
        );
        let rotate = |x: &str| {
            "Xa@ = Slice Xh@ [0] [2] [3]; Xb@ = Slice Xh@ [2] [4] [3]; Xn@ = Neg Xb@; Xo@ = Concat Xn@ Xa@ axis=-1;
             Xc@ = Mul Xh@ cos; Xd@ = Mul Xo@ sin; Xr@ = Add Xc@ Xd@;"
                .replace('X', x)
        };
        let repeat = |x: &str| {
            "X1@ = Unsqueeze present.@.X [2]; X2@ = Expand X1@ [1,1,2,1,1]; Xs@ = Reshape X2@ [0,4,-1,4];"
                .replace('X', x)
        };
        let attention = format!(
            "{HEADS} {} {} present.@.key = Concat past.@.key kr@ axis=2; present.@.value = Concat past.@.value vh@ axis=2;
             {} {} kt@ = Transpose keys@ perm=[0,1,3,2]; ql@ = Mul qr@ 0.7; kl@ = Mul kt@ 0.7; s@ = MatMul ql@ kl@;
             masked@ = Add s@ mask; p@ = Softmax masked@; o@ = MatMul p@ values@; {JOIN_HEADS}",
            rotate("q"),
            rotate("k"),
            repeat("key"),
            repeat("value"),
        );
        Self::new(MASK_AND_POSITIONS, 2, start, attention)
    }

    /// ONNX's own operators, with no input but the tokens and the past.
    pub fn standard() -> Self {
        let attention = "qr@ = RotaryEmbedding q@ cosines sines place num_heads=4;
            kr@ = RotaryEmbedding k@ cosines sines place num_heads=2;
            y@,present.@.key,present.@.value = Attention qr@ kr@ v@ _ past.@.key past.@.value
                is_causal=1 q_num_heads=4 kv_num_heads=2;";
        Self::new("", 2, "x0 = Identity embedded; place = Unsqueeze at [0];".into(), attention.into())
    }

    /// As ONNX Runtime's builder writes it for a CPU, with a depth that the past does not state.
    pub fn group_query() -> Self {
        let start = "x0 = Identity embedded; count = ReduceSum attention_mask [1] keepdims=0; last = Sub count #1;
            lengths = Cast last to=6; sizes = Shape attention_mask; width = Gather sizes #1; longest = Cast width to=6;";
        let attention = "y@,present.@.key,present.@.value = com.microsoft.GroupQueryAttention q@ k@ v@
            past.@.key past.@.value lengths longest cosines sines num_heads=4 kv_num_heads=2 do_rotary=1;";
        let decoder = Self::new("attention_mask:INT64[batch,total]", 2, start.into(), attention.into());
        Self { depth: "kv_cache_dim", ..decoder }
    }

    pub fn multi_head() -> Self {
        let attention = "qr@ = com.microsoft.RotaryEmbedding q@ position_ids cosines sines;
            kr@ = com.microsoft.RotaryEmbedding k@ position_ids cosines sines;
            y@,present.@.key,present.@.value = com.microsoft.MultiHeadAttention qr@ kr@ v@ _ attention_mask _
                past.@.key past.@.value num_heads=4 unidirectional=1;";
        let inputs = "attention_mask:INT32[batch,total] position_ids:INT64[batch,new]";
        Self::new(inputs, 4, "x0 = Identity embedded;".into(), attention.into())
    }

    /// Replaces some text of its nodes.
    #[track_caller]
    pub fn with(mut self, from: &str, to: &str) -> Self {
        let parts = [&mut self.start, &mut self.attention, &mut self.head];
        let part = parts.into_iter().find(|part| part.contains(from)).expect("the decoder has this text");
        *part = part.replace(from, to);
        self
    }

    /// A token sees so many keys, its own among them.
    pub fn windowed(self, keys: usize) -> Self {
        let window = format!("edge = Sub column #{keys}; near = Greater keys edge; seen = And earlier near;");
        self.with("seen = LessOrEqual keys column;", &format!("earlier = LessOrEqual keys column; {window}"))
    }

    fn nodes(&self) -> String {
        let layer = |layer: usize| {
            let nodes = format!(
                "n@ = LayerNormalization x@ gain; q@ = MatMul n@ wq@; k@ = MatMul n@ wk@; v@ = MatMul n@ wv@; {}
                 out@ = MatMul y@ wo@; bent@ = Tanh out@; x{} = Add x@ bent@;",
                self.attention,
                layer + 1
            );
            nodes.replace('@', &layer.to_string())
        };
        format!(
            "embedded = Gather words input_ids; shape = Shape input_ids; new = Gather shape #1; held = Shape past.0.key;
             past = Gather held #2; total = Add past new; at = Range past total #1; keys = Range #0 total #1;
             {} {} {}",
            self.start,
            (0..LAYERS).map(layer).collect::<String>(),
            self.head
        )
    }

    fn outputs() -> String {
        format!("logits {}", slots().map(|slot| format!("present.{slot} ")).collect::<String>())
    }

    /// The signature and the weights.
    fn empty(&self, more_inputs: &str) -> Source {
        let past = |slot| format!("past.{slot}:FP32[batch,{},past,{}] ", self.key_heads, self.depth);
        let pasts: String = slots().map(past).collect();
        let inputs = format!("input_ids:INT64[batch,new] {} {pasts} {more_inputs}", self.inputs);
        let mut source = Source::new(&inputs, &Self::outputs()).weights("words", &[VOCABULARY, 16]);
        source = source.weights("places", &[CONTEXT, 16]).weights("head", &[16, VOCABULARY]).weights("gain", &[16]);
        source = source.weights("cosines", &[CONTEXT, 2]).weights("sines", &[CONTEXT, 2]).weights("slopes", &[4, 1, 1]);
        for layer in 0..LAYERS {
            for (name, heads) in [("wq", 4), ("wk", self.key_heads), ("wv", self.key_heads), ("wo", 4)] {
                source = source.weights(&format!("{name}{layer}"), &[16, heads * DEPTH]);
            }
        }
        source.constant("frequencies", "FP32", &[1, 2, 1], json!(noise(&[2], 1).data::<f32>()));
        let triangle: Vec<_> = (0..CONTEXT * CONTEXT).map(|at| at % CONTEXT <= at / CONTEXT).collect();
        source.constant("triangle", "BOOL", &[CONTEXT, CONTEXT], json!(triangle));
        source
    }

    pub fn source(&self) -> Source {
        self.empty("").ops(&self.nodes())
    }

    /// With another decoder as the branch for a prompt, in which the past is not read.
    pub fn merged_with(&self, first: Self) -> Source {
        let first = first.with("Concat past.@.key kh@ axis=-2", "Identity kh@");
        let first = first.with("Concat past.@.value vh@ axis=-2", "Identity vh@");
        let prompt = first.nodes().replace("Gather held #2", "Identity #0");
        let branch = |nodes: &str| {
            Source::new("", &Self::outputs().replace("present", "kept").replace("logits", "scores"))
                .ops(&nodes.replace("present", "kept").replace("logits", "scores"))
        };
        let outputs = Self::outputs().trim().replace(' ', ",");
        let source = self.empty("use_cache_branch:BOOL[1]").ops(&format!("{outputs} = If use_cache_branch"));
        source.block("then_branch", branch(&self.nodes())).block("else_branch", branch(&prompt))
    }
}

pub fn slots() -> impl Iterator<Item = String> {
    (0..LAYERS).flat_map(|layer| ["key", "value"].map(|part| format!("{layer}.{part}")))
}
