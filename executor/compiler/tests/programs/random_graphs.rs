//! Seeded random graphs give the same answers with and without optimisation, alone and in a batch.

use fastrand::Rng;
use millrace_ir::ErrorKind;

use crate::harness::{Source, difference, noise, request, run_batch};

/// Each makes `$y`, shaped `[n, 4, length, 4]` like `$a` and `$b`. Other names with `$` are its own.
const PIECES: &[&str] = &[
    "$y = Add $a $b",
    "$y = Sub $a $b",
    "$y = Mul $a $b",
    "$y = Max $a $b",
    "$y = Add $a row",
    "$y = Mul channel $a",
    "$y = Add $a channel",
    "$y = Mul $a 0.5",
    "$y = Div $a 1",
    "$y = Relu $a",
    "$y = Tanh $a",
    "$y = Sin $a",
    "$y = Clip $a _ 0.5",
    "$y = LeakyRelu $a alpha=0.1",
    "$y = Sum $a $b $a",
    "$y = Identity $a",
    "$y = MatMul $a matrix",
    "$t = Transpose matrix; $y = MatMul $a $t",
    "$y = Softmax $a",
    "$y = Softmax $a axis=0",
    "$y = LayerNormalization $a row epsilon=0.1",
    "$y = Conv $a filters row pads=[1,1,1,1]",
    "$y = Conv $a depthwise group=4 auto_pad=SAME_UPPER",
    "$y = ConvTranspose $a filters pads=[1,1,1,1]",
    "$y = MaxPool $a kernel_shape=[3,3] pads=[1,1,1,1]",
    "$y = AveragePool $a kernel_shape=[3,1] pads=[1,0,1,0]",
    "$v = Exp row; $y = BatchNormalization $a row row row $v",
    "$m = ReduceMean $a [2,3]; $y = Mul $m $b",
    "$y = Transpose $a perm=[0,3,2,1]",
    "$t = Transpose $a perm=[2,0,3,1]; $y = Transpose $t perm=[1,3,0,2]",
    "$c = Concat $a $b axis=1; $p,$y = Split $c [4,4] axis=1",
    "$c = Concat $a $b axis=2; $s = Shape $a start=2 end=3; $e = Add $s [1]; $y = Slice $c [1] $e [2]",
    "$f = Flatten $a axis=3; $g = Gemm $f matrix row alpha=0.5; $s = Shape $b; $y = Reshape $g $s",
    "$s = Size $a; $f = Cast $s to=FP32; $y = Div $b $f",
    "$s = Shape $a; $e = Expand row $s; $y = Add $e $b",
    "$s = Sigmoid $a; $y = Mul $s $a",
    "$u = Div $a 1.4142135; $e = Erf $u; $s = Add $e 1; $p = Mul $a $s; $y = Mul $p 0.5",
    "$m = ReduceMean $a [3]; $d = Sub $a $m; $p = Mul $d $d; $v = ReduceMean $p [3]; $e = Add $v 0.1; $s = Sqrt $e; $y = Div $d $s",
    "$k = Transpose $b perm=[0,1,3,2]; $s = MatMul $a $k; $h = Mul $s 0.25; $p = Softmax $h; $y = MatMul $p $b",
    "$t = Greater x 0; $y = Where $t $a $b",
    "$t = Greater x 0; $i = NonZero $t; $s = Shape $i; $f = Cast $s to=FP32; $m = ReduceMax $f; $y = Div $a $m",
];

pub fn random_program(rng: &mut Rng) -> Source {
    let (mut values, mut ops) = (vec!["x".to_owned()], String::new());
    let mut inner = Vec::new();
    for index in 0..rng.usize(1..12) {
        let piece = rng.choice(PIECES).unwrap();
        let [a, b] = [2, 5].map(|reach| values[values.len() - 1 - rng.usize(..values.len().min(reach))].clone());
        let piece = piece.replace("$a", &a).replace("$b", &b).replace('$', &format!("v{index}"));
        inner.extend(
            piece.split(';').map(|node| node.split([' ', ',']).find(|word| !word.is_empty()).unwrap().to_owned()),
        );
        ops = format!("{ops}{piece};");
        values.push(format!("v{index}y"));
    }
    // Fetching what a pattern would swallow must keep it.
    let last = inner.pop().unwrap();
    inner.retain(|_| rng.u32(..8) == 0);
    let source = Source::new("x:FP32[n,4,length,4]", &format!("{last} {}", inner.join(" ")));
    let source = source.weights("row", &[4]).weights("channel", &[4, 1, 1]).weights("matrix", &[4, 4]);
    source.weights("filters", &[4, 4, 3, 3]).weights("depthwise", &[4, 1, 2, 3]).ops(&ops)
}

#[test]
fn optimising_and_batching_keep_answers() {
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let source = random_program(&mut rng);
        let (model, oracle) = (source.load(), source.oracle().unwrap());
        let inputs = [0, 1, 2].map(|_| [("x", noise(&[rng.usize(1..3), 4, rng.usize(2..4), 4], rng.u64(..)))]);
        let requests = |model| inputs.each_ref().map(|inputs| request(model, inputs, &[]).unwrap());
        let alone = requests(&model).map(|request| run_batch(&model, &[request]).remove(0));
        assert_eq!(run_batch(&model, &requests(&model)), alone, "seed {seed}: {}", source.0["ops"]);
        for (actual, expected) in alone.into_iter().zip(run_batch(&oracle, &requests(&oracle))) {
            assert_eq!(difference(&actual.unwrap(), &expected.unwrap()), None, "seed {seed}: {}", source.0["ops"]);
        }
    }
}

/// Changes one name, number or list somewhere in a JSON value.
fn mutate(json: &mut serde_json::Value, rng: &mut Rng, words: &[&str]) {
    use serde_json::Value::{Array, Number, Object, String};
    match json {
        Object(fields) if !fields.is_empty() => {
            let index = rng.usize(..fields.len());
            mutate(fields.values_mut().nth(index).unwrap(), rng, words);
        }
        Array(items) if !items.is_empty() => match (rng.u32(..12), rng.usize(..items.len())) {
            (0, index) => drop(items.remove(index)),
            (1, index) => items.push(items[index].clone()),
            (_, index) => mutate(&mut items[index], rng, words),
        },
        Number(_) => *json = rng.choice([0, 1, -1, 2, 3, -5, 1 << 31, 1 << 40, i64::MAX, i64::MIN]).into(),
        String(text) if text.starts_with(char::is_uppercase) && DATATYPES.contains(&text.as_str()) => {
            *json = (*rng.choice(DATATYPES).unwrap()).into()
        }
        String(text) if text.starts_with(char::is_uppercase) => *json = (*rng.choice(words).unwrap()).into(),
        String(_) => *json = rng.choice(["x", "row", "matrix", "filters", "v0y", "v1y", ""]).into(),
        _ => {}
    }
}

const DATATYPES: &[&str] = &["FP32", "INT64", "FP16", "BOOL", "BYTES", "UINT8"];

#[test]
fn a_mutated_program_is_refused_or_runs_but_never_panics() {
    let operators: Vec<_> = millrace_ops::operators().map(|(_, name)| name).collect();
    let (mut ran, mut refused) = (0, 0);
    for seed in 0..3000 {
        let mut rng = Rng::with_seed(seed);
        let mut source = random_program(&mut rng);
        for _ in 0..rng.usize(1..3) {
            let part = rng.choice(["ops", "ops", "ops", "constants", "inputs"]).unwrap();
            mutate(&mut source.0[part], &mut rng, &operators);
        }
        let inputs = [("x", noise(&[rng.usize(..3), 4, rng.usize(..3), 4], seed))];
        match source.try_load(&millrace_cpu::Cpu::new(1)).and_then(|model| crate::harness::run(&model, &inputs, &[])) {
            Ok(_) => ran += 1,
            Err(error) => {
                assert_ne!(error.kind, ErrorKind::Internal, "seed {seed}: {error}: {}", source.0["ops"]);
                refused += 1;
            }
        }
    }
    assert!(ran > 300 && refused > 300, "{ran} ran and {refused} were refused");
}
