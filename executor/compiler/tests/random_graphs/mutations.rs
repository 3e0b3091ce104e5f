//! A program that is damaged at random is refused or runs, and never panics.

use fastrand::Rng;
use millrace_cpu::Cpu;
use millrace_ir::ErrorKind;
use millrace_testing::run;

use crate::generator::RandomProgram;
use crate::shrink;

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
        String(_) => *json = rng.choice(["x", "at", "root0", "root1", "v0y", "v1y", ""]).into(),
        _ => {}
    }
}

const DATATYPES: &[&str] = &["FP32", "INT64", "FP16", "BOOL", "BYTES", "UINT8"];

#[test]
fn a_mutated_program_is_refused_or_runs_but_never_panics() {
    let _thresholds = shrink(0);
    let operators: Vec<_> = millrace_ops::operators().map(|(_, name)| name).collect();
    let (mut ran, mut refused) = (0, 0);
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let original = RandomProgram::new(&mut rng, 60);
        for _ in 0..30 {
            let mut source = original.source.clone();
            for _ in 0..rng.usize(1..3) {
                let part = rng.choice(["ops", "ops", "ops", "constants", "inputs"]).unwrap();
                mutate(&mut source.0[part], &mut rng, &operators);
            }
            let inputs = rng.choice(&original.requests).unwrap();
            match source.try_load(&Cpu::new(1)).and_then(|model| run(&model, inputs, &[])) {
                Ok(_) => ran += 1,
                Err(error) => {
                    assert_ne!(error.kind, ErrorKind::Internal, "seed {seed}: {error}: {}", source.0["ops"]);
                    refused += 1;
                }
            }
        }
    }
    assert!(ran > 300 && refused > 300, "{ran} ran and {refused} were refused");
}
