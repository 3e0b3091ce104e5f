//! The nodes that random programs are made of, in the notation of `Source::ops`.
//!
//! A piece makes the FP32 value `$y`, and one that does not fit its operands is dropped. It may read:
//!
//! | word | is |
//! |---|---|
//! | `$a` | any earlier value, which may be a constant or come from constants alone |
//! | `$s`, `$b` | a value of the same shape; a value or a new constant that broadcasts against it |
//! | `<2,3>`, `u8<2,3>` | a new FP32 constant of this shape, perhaps computed from others; one of bytes |
//! | `{axis}`, `{perm}` | one of the axes of `$a`, and a permutation of them all |
//! | `{channels}`, `{last}`, `{rows}` | the sizes of its second axis, its last, and the one before the last |
//! | `{j}`, `{k}` | any sizes |
//! | `(A|B)` | one of these |
//!
//! Other names with `$` are the piece's own.

pub const PIECES: &[&str] = &[
    // Pointwise
    "$y = (Add|Sub|Mul|Max|Min) $a $b",
    "$y = (Add|Sub|Mul|Max) $b $a",
    "$y = Add $a $s",
    "$y = (Mul|Div|Add) $a (0.5|1|-2)",
    "$y = (Relu|Tanh|Sin|Sigmoid|Neg|Abs|Erf|Gelu|HardSwish|Softplus|Identity) $a",
    "$y = Clip $a (_|-0.25) 0.5",
    "$y = LeakyRelu $a alpha=0.1",
    "$y = PRelu $a $b",
    "$y = (Sum|Mean) $a $b $s",
    "$g = Sigmoid $a; $y = Mul $g $a",
    "$u = Div $a 1.4142135; $e = Erf $u; $t = Add $e 1; $p = Mul $a $t; $y = Mul $p 0.5",
    // Products
    "$y = MatMul $a <{last},{k}>",
    "$y = MatMul $a <{last},{last}>",
    "$y = MatMul $a <{last}>",
    "$y = MatMul <{k},{rows}> $a",
    "$t = Transpose <{k},{last}>; $y = MatMul $a $t",
    "$m = MatMul $a <{last},{last}>; $h = Add $m <{last}>; $r = Add $h $s; $y = (Relu|Tanh|Identity) $r",
    "$m = MatMul $a <{last},{last}>; $y = Add $b $m",
    "$m = MatMul $a <{last},{k}>; $h = Relu $m; $y = MatMul $h <{k},{last}>",
    "$m = MatMul $a <{last},{k}>; $h = Add $m <{k}>; $y = Gather $h (#0|#-1|#1) axis={axis}",
    "$m = MatMul $a <{last},{last}>; $h = Add $m $s; $y = Slice $h ([0] [1]|[1] [3]|[-1] [99]) [{axis}]",
    "$t = Transpose $s perm=([1,0]|[0,2,1]|[0,1,3,2]); $y = MatMul $a $t",
    "$f = Flatten $a axis=-1; $y = Gemm $f <{last},{k}> (_|<{k}>|<1,1>) (alpha=0.5|beta=2|)",
    "$f = Flatten $a axis=-1; $g = Gemm $f <{last},{last}> transB=1; $z = Shape $s; $y = Reshape $g $z",
    "$y = Einsum $a <{last},{k}> equation=...i,ij->...j",
    "$y = Einsum $a $s equation=(...i,...i->...|bi...,bj...->bij)",
    "$c = Mul <{k},1> 0.05; $y = com.microsoft.MatMulNBits $a u8<{k},1,32> $c K={last} N={k} block_size=64",
    "$c = Mul <{last},1> 0.05; $m = com.microsoft.MatMulNBits $a u8<{last},1,16> $c K={last} N={last} block_size=32;
     $r = Add $m $s; $y = (Relu|Tanh) $r",
    "$n = Cast <{last},{last}> to=(FP16|BF16); $w = Cast $n to=FP32; $t = (Transpose|Identity) $w; $m = MatMul $a $t;
     $h = Add $m $b; $y = (Relu|Identity) $h",
    "$n = Cast <{k},{last}> to=(FP16|BF16|FP32); $w = Cast $n to=FP32; $r = Gather $w at; $e = ReduceSum $r [0];
     $h = Add $a $e; $t = Transpose $w; $y = MatMul $h $t",
    // Normalisations and reductions
    "$y = (Softmax|LogSoftmax) $a (axis={axis}|)",
    "$y = (LayerNormalization|RMSNormalization) $a <{last}> epsilon=0.1",
    "$y = LayerNormalization $a <{last}> $b epsilon=0.1",
    "$m = ReduceMean $a [-1]; $d = Sub $a $m; $p = Mul $d $d; $v = ReduceMean $p [-1]; $e = Add $v 0.1;
     $r = Sqrt $e; $n = Div $d $r; $y = Mul $n <{last}>",
    "$p = Pow $a 2; $v = ReduceMean $p [{axis}]; $e = Add $v 0.1; $r = Sqrt $e; $y = Div $a $r",
    "$v = Exp <{channels}>; $y = BatchNormalization $a <{channels}> <{channels}> <{channels}> $v",
    "$y = InstanceNormalization $a <{channels}> <{channels}> epsilon=0.1",
    "$y = (ReduceMean|ReduceMax|ReduceSum|ReduceL2) $a ([{axis}]|[2,3]) keepdims=(0|1)",
    "$m = (ReduceMean|ReduceMax) $a ([{axis}]|[2,3]|); $y = Mul $m $s",
    "$y = CumSum $a #{axis}",
    "$y,$i = TopK $a [1] axis={axis}",
    // Attention
    "$t = Transpose $s perm=[0,1,3,2]; $q = MatMul $a $t; $h = Mul $q 0.25; $p = Softmax $h; $y = MatMul $p $s",
    "$q = MatMul $a <1,1,{last},{j}>; $h = Add $q <(1,1,1,|){j}>; $p = Softmax $h; $y = MatMul $p <1,1,{j},{k}>",
    "$t = Transpose $a perm=[0,1,3,2]; $q = MatMul <1,{channels},{j},{last}> $t; $p = Softmax $q; $y = MatMul $p $s",
    "$y = Attention $a $s $s (is_causal=1|)",
    "$y = Attention $a $s $a q_num_heads=1 kv_num_heads=1 (is_causal=1|)",
    "$y = Attention $a $s $s _ $s $a (is_causal=1|right_window_size=1|) (left_window_size=0|left_window_size=2|)",
    "$q = Concat $a $s axis=1; $y = Attention $q $s $a (<1,1,1,{rows}>|) (is_causal=1|left_window_size=1|)",
    "$y = RotaryEmbedding $a <1,1,1> <1,(1|{rows}),1> rotary_embedding_dim=2 num_heads=(0|1) interleaved=(0|1)",
    // Images
    "$y = Conv $a <{k},{channels},3,3> (<{k}>|) pads=([1,1,1,1]|[0,2,1,0]) (strides=[2,1]|dilations=[1,2]|||)",
    "$y = Conv $a <16,{channels},(3,3|1,1)> auto_pad=SAME_UPPER",
    "$w = Conv $a <16,{channels},1,1>; $y = Conv $w <16,16,3,3> <16> pads=[1,1,1,1]",
    "$y = Conv $a <{k},{channels},(1|3)> pads=[1,1]",
    "$c = Conv $a <{channels},{channels},3,3> pads=[1,1,1,1]; $r = Add $c $b; $y = Relu $r",
    "$c = Conv $a <{k},{channels},1,1>; $m = Mul $c <{k},1,1>; $y = Add $m <{k},1,1>",
    "$y = Conv $a <{channels},1,2,3> group={channels} auto_pad=SAME_UPPER",
    "$y = ConvTranspose $a <{channels},{k},(3,3|2,2)> (pads=[1,1,1,1]|strides=[2,2])",
    "$y = (MaxPool|AveragePool) $a kernel_shape=[3,2] pads=[1,1,1,0] (strides=[2,2]|)",
    "$y = (GlobalAveragePool|GlobalMaxPool) $a",
    "$y = Resize $a _ _ [{j},{k}] axes=[-2,-1] mode=linear",
    // Movement
    "$y = Transpose $a perm={perm}",
    "$t = Transpose $a perm={perm}; $y = Transpose $t",
    "$y = Concat $a $s axis={axis}",
    "$c = Concat $s $a axis={axis}; $p,$y = Split $c axis={axis} num_outputs=2",
    "$y = Slice $a ([0] [1]|[1] [3]|[-2] [99]) [{axis}]",
    "$y = Slice $a [99] [-99] [{axis}] [-2]",
    "$y = Gather $a (#0|#-1|[0,0]|at) axis={axis}",
    "$y = Pad $a ([1,2]|[0,0]) _ [{axis}] mode=(constant|edge)",
    "$y = Tile $a ([1,2]|[2,1,1]|[1,1,2]|[1,2,1,1])",
    "$y = Expand $a ([2,1,1]|[1,1,1,3]|[1])",
    "$y = Trilu $a",
    "$y = Unsqueeze $a [{axis}]",
    "$y = Squeeze $a [{axis}]",
    "$y = Flatten $a axis={axis}",
    "$y = Reshape $a ([0,-1]|[0,0,-1]|[-1,{last}]|[0,1,-1,{last}]|[0,0,2,-1])",
    // Arithmetic on shapes
    "$c = Concat $a $s axis={axis}; $z = Shape $a; $n = Gather $z [{axis}]; $e = Add $n [1];
     $y = Slice $c [1] $e [{axis}]",
    "$z = Size $a; $f = Cast $z to=FP32; $g = Add $f 1; $y = Div $s $g",
    "$z = Shape $a; $e = Expand $b $z; $y = Add $e $s",
    "$z = Shape $a; $n = Gather $z #{axis}; $r = Range #0 $n #1; $y = Gather <64,{k}> $r",
    "$z = Shape $a; $n = Gather $z [{axis}]; $m = MatMul <{j},{k}> <{k},{last}>; $y = Slice $m [0] $n",
    "$z = Shape $a; $n = Gather $z [-1]; $m = Concat $n $n axis=0; $c = ConstantOfShape $m; $y = MatMul $a $c",
];

/// These jump at some values, so `$a` must be one that no rounding has touched.
pub const DISCONTINUOUS_PIECES: &[&str] = &[
    "$t = Greater $a 0; $y = Where $t $s $b",
    "$t = Greater $a 0; $i = NonZero $t; $z = Shape $i; $f = Cast $z to=FP32; $m = ReduceMax $f; $y = Div $s $m",
    "$t = Greater $a -0.9; $f = Reshape $t [-1]; $y = Compress $s $f",
    "$t = Greater $a 0; $c = Cast $t to=INT64; $z = Shape $a; $m = ReduceMax $c keepdims=0; $w = Mul $z $m;
     $e = Expand 0.5 $w; $y = Add $e $s",
    // Steps that merge after one whose size depends on data, and read values from before it.
    "$m = ReduceMax $a [-1] keepdims=0; $t = Greater $m 0.4; $f = Reshape $t [-1]; $r = Reshape $s [-1,{last}];
     $c = Compress $r $f axis=0; $h = MatMul $c <{last},{last}>; $e = ReduceSum $h [0]; $y = (Add|Mul) $s $e",
    "$f = Reshape $a [-1]; $t = Greater $f 0; $i = NonZero $t; $r = Reshape $s [-1,1]; $g = Gather $r $i;
     $h = MatMul $g <1,{k}>; $y = (Softmax|Tanh) $h",
    "$t = Greater $a 0.5; $c = Cast $t to=INT64; $m = ReduceMax $c keepdims=0; $n = Add $m [1];
     $v,$i = TopK $a $n axis={axis}; $g = GatherElements $s $i axis={axis}; $y = Sub $v $g",
    "$t = Greater $a 0.9; $c = Cast $t to=INT64; $m = ReduceSum $c keepdims=0; $n = Add $m [1];
     $v = Slice $s [0] $n [{axis}]; $h = MatMul $v <{last},{last}>; $e = CumSum $h #0; $y = Sub $e $v",
    "$i = ArgMax $a axis={axis}; $y = GatherElements $s $i axis={axis}",
    "$h = Cast $a to=(FP16|BF16|FP64); $n = Neg $h; $y = Cast $n to=FP32",
    "$h = Cast $a to=(FP16|BF16); $d = Add $h $h; $r = (Relu|Identity|Sign) $d; $m = Max $r $h; $y = Cast $m to=FP32",
    "$q = QuantizeLinear $a 0.01; $y = DequantizeLinear $q 0.01",
    "$q,$c,$z = DynamicQuantizeLinear $a; $m = MatMulInteger $q u8<{last},{k}> $z u8<>; $f = Cast $m to=FP32;
     $g = Mul $c 0.002; $h = Mul $f $g; $y = Add $h <{k}>",
    "$q,$c,$z = DynamicQuantizeLinear $a; $m = ConvInteger $q u8<{k},{channels},2,3> $z u8<> pads=[1,1,0,1];
     $f = Cast $m to=FP32; $g = Mul $c 0.0005; $h = Mul $f $g; $y = Add $h <{k},1,1>",
    "$c = Mul <{last},1> 0.05;
     $m = com.microsoft.MatMulNBits $a u8<{last},1,32> $c K={last} N={last} block_size=64 accuracy_level=4;
     $r = Add $m $s; $y = (Relu|Tanh) $r",
    // With powers of two as scales, floats are as exact as integers, and there are many ties.
    "$z = (Identity u8<>|Cast #-5 to=INT8); $q = QuantizeLinear $a 0.125 $z; $x = DequantizeLinear $q 0.125 $z;
     $w = DequantizeLinear u8<{last},{last}> 0.0078125 u8<>; $m = MatMul $x $w; $p = QuantizeLinear $m 0.25 $z;
     $d = DequantizeLinear $p 0.25 $z; $h = (Add $d $x|Add $d 0.5|Relu $d|Mul $d $x); $r = QuantizeLinear $h 0.125 $z;
     $y = DequantizeLinear $r 0.0625 $z",
    "$z = (Identity u8<>|Cast #-5 to=INT8); $q = QuantizeLinear $a 0.125 $z; $x = DequantizeLinear $q 0.125 $z;
     $w = DequantizeLinear u8<{channels},{channels},3,3> 0.00390625 u8<>; $c = Conv $x $w pads=[1,1,1,1];
     $p = QuantizeLinear $c 0.25 $z; $d = DequantizeLinear $p 0.25 $z; $h = (Add $d $x|Add $x $d|Relu $d);
     $r = QuantizeLinear $h 0.125 $z; $e = DequantizeLinear $r 0.125 $z;
     $g = (MaxPool $e kernel_shape=[2,2] pads=[1,0,0,1]|Flatten $e|Concat $e $x axis=1); $t = QuantizeLinear $g 0.125 $z;
     $y = DequantizeLinear $t 0.0625 $z",
    "$z = (Identity u8<>|Cast #-5 to=INT8); $q = QuantizeLinear $a 0.01 $z;
     $c = QLinearConv $q 0.01 $z (u8<{k},{channels},3,2>|u8<{k},{channels},3>|u8<{channels},1,3,3> group={channels})
     0.003 u8<> 0.05 $z (auto_pad=SAME_UPPER|strides=[2,1] pads=[2,1,0,1]); $y = DequantizeLinear $c 0.05 $z",
    "$z = (Identity u8<>|Cast #-5 to=INT8); $q = QuantizeLinear $a 0.01 $z;
     $m = QLinearMatMul $q 0.01 $z u8<{last},{last}> 0.003 u8<> 0.05 $z;
     $r = com.microsoft.QLinearAdd $m 0.05 $z $q 0.01 $z 0.07 $z; $y = DequantizeLinear $r 0.07 $z",
    "$f = Flatten $a axis=-1; $y = ai.onnx.ml.TreeEnsembleRegressor $f n_targets=1 nodes_treeids=[0,0,0,1,1,1]
     nodes_nodeids=[0,1,2,0,1,2] nodes_featureids=[0,0,0,0,0,0] nodes_values=[0.1,0.0,0.0,-0.3,0.0,0.0]
     nodes_modes=[\"BRANCH_LEQ\",\"LEAF\",\"LEAF\",\"BRANCH_GT\",\"LEAF\",\"LEAF\"] nodes_truenodeids=[1,0,0,1,0,0]
     nodes_falsenodeids=[2,0,0,2,0,0] target_treeids=[0,0,1,1] target_nodeids=[1,2,1,2] target_ids=[0,0,0,0]
     target_weights=[0.5,-1.0,0.25,2.0]",
];

/// A node with blocks.
pub struct Control {
    pub ops: &'static str,

    pub blocks: &'static [Block],
}

pub struct Block {
    pub name: &'static str,
    pub inputs: &'static str,
    pub outputs: &'static str,
    pub ops: &'static str,
}

pub const CONTROL_PIECES: &[Control] = &[
    Control {
        ops: "$z = Size $a; $m = Mod $z #2; $c = Equal $m #0; $y = If $c",
        blocks: &[
            Block { name: "then_branch", inputs: "", outputs: "$p", ops: "$p = MatMul $a <{last},{last}>" },
            Block { name: "else_branch", inputs: "", outputs: "$q", ops: "$q = Add $s $b" },
        ],
    },
    Control {
        ops: "($y,$all|$last,$y) = Loop (#0|#1|#3) true $a",
        blocks: &[Block {
            name: "body",
            inputs: "$turn $go $h",
            outputs: "$go $next $m",
            ops: "$m = MatMul $h <{last},{last}>; $r = Add $m $s; $next = Tanh $r",
        }],
    },
    Control {
        ops: "$y = Scan $a num_scan_inputs=1 scan_input_axes=[{axis}]",
        blocks: &[Block { name: "body", inputs: "$row", outputs: "$r", ops: "$m = Mul $row <1>; $r = Softplus $m" }],
    },
];
