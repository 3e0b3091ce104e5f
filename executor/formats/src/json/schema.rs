//! Keeps the JSON Schema and the manual's examples true to the reader.

use std::io::Write;
use std::process::Stdio;

use millrace_ir::{DType, MAX_RANK};
use serde_json::{Value, json};

use super::{BLOCK_KEYS, DEFAULT_OPSET, INPUT_KEYS, OP_KEYS, PROGRAM_KEYS, tensor};
use crate::limits::MAX_NODES;
use crate::testing::{import_with, manual_examples, manual_files};
use crate::upgrade::NEWEST_OPSET;

const SCHEMA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../openapi/program.schema.json");

/// Whether each value conforms to the schema, by Python's `jsonschema`.
fn conforming(values: &[Value]) -> Option<Vec<bool>> {
    let mut script = millrace_needs::script("validate_json.py")?;
    let mut validator = script.arg(SCHEMA).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    validator.stdin.take().unwrap().write_all(&serde_json::to_vec(values).unwrap()).unwrap();
    let verdicts: Vec<bool> = serde_json::from_slice(&validator.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(verdicts.len(), values.len());
    Some(verdicts)
}

/// Every value that differs from this one in one place.
fn variants(value: &Value) -> Vec<Value> {
    let mut all = vec![json!(null), json!(true), json!(1), json!(-1.5), json!(""), json!("x"), json!([]), json!({})];
    let mut add = |change: &dyn Fn(&mut Value)| {
        let mut copy = value.clone();
        change(&mut copy);
        all.push(copy);
    };
    if let Some(members) = value.as_object() {
        add(&|copy| copy["$stray"] = json!(1));
        for (key, member) in members {
            add(&|copy| _ = copy.as_object_mut().unwrap().remove(key));
            variants(member).iter().for_each(|variant| add(&|copy| copy[key] = variant.clone()));
        }
    }
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        variants(item).iter().for_each(|variant| add(&|copy| copy[index] = variant.clone()));
    }
    all
}

#[test]
fn the_schema_has_the_readers_keys_and_limits() {
    let schema: Value = serde_json::from_slice(&std::fs::read(SCHEMA).unwrap()).unwrap();
    let parts = &schema["$defs"];
    let objects = [
        (&schema, PROGRAM_KEYS),
        (&parts["block"], BLOCK_KEYS),
        (&parts["input"], INPUT_KEYS),
        (&parts["op"], OP_KEYS),
        (&parts["tensor"], tensor::KEYS),
    ];
    for (object, keys) in objects {
        let listed = object["properties"].as_object().unwrap();
        assert!(listed.len() == keys.len() && keys.iter().all(|key| listed.contains_key(*key)), "{keys:?}");
        assert_eq!(object["additionalProperties"], false);
    }
    assert_eq!(parts["datatype"]["enum"], json!(DType::all().map(DType::name).collect::<Vec<_>>()));
    assert_eq!(schema["properties"]["opset"]["default"], DEFAULT_OPSET);
    assert_eq!(schema["properties"]["opset"]["maximum"], NEWEST_OPSET);
    assert_eq!(parts["ops"]["maxItems"], MAX_NODES);
    assert_eq!(parts["input"]["properties"]["shape"]["maxItems"], MAX_RANK);
    assert_eq!(parts["tensor"]["properties"]["shape"]["maxItems"], MAX_RANK);
}

/// The schema cannot know what names mean or whether data fits its shape, so only the reader may refuse for those.
#[test]
fn the_schema_and_the_reader_agree_on_the_examples_and_on_slips_in_them() {
    let about_form = ["unknown key", "is missing", "reserved", "an object,", "a name,", "a size", "one of BOOL"];
    let examples: Vec<Value> = manual_examples().map(|text| serde_json::from_str(text).unwrap()).collect();
    assert!(examples.len() >= 3);
    let slips = examples.iter().flat_map(variants);
    let programs: Vec<_> = examples.iter().cloned().chain(slips).collect();
    let Some(verdicts) = conforming(&programs) else { return };
    for (program, valid) in programs.iter().zip(verdicts) {
        match import_with(program.to_string(), &manual_files()) {
            Ok(_) => assert!(valid, "only the schema refuses {program}"),
            Err(error) => {
                assert!(!examples.contains(program), "{error}");
                let malformed = about_form.iter().any(|words| error.message.contains(words));
                assert!(!(valid && malformed), "only the reader refuses {program}: {error}");
            }
        }
    }
}
