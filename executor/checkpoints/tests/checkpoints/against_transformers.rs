//! Every family gives what `transformers` gives, on the checkpoints of `tests/python/make_checkpoints.py`.

use std::fs;
use std::path::Path;

use bytes::Bytes;
use millrace_checkpoints::{Files, import, is_config};
use millrace_ir::{Result, Tensor, ensure};
use millrace_testing::{request, run_batch};
use serde::Deserialize;

use crate::load;

#[derive(Deserialize)]
pub struct Exchange {
    pub inputs: Vec<Listed<i64>>,
    pub outputs: Vec<Listed<f32>>,
}

#[derive(Deserialize)]
pub struct Listed<T> {
    name: String,
    pub shape: Vec<usize>,
    pub data: Vec<T>,
}

/// Its `config.json`, and the other files.
pub fn read_checkpoint(folder: &Path) -> (Bytes, Files) {
    let entries = folder.read_dir().unwrap().map(|entry| entry.unwrap());
    let mut files: Files = entries
        .map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap().into()))
        .collect();
    (files.remove("config.json").unwrap(), files)
}

pub fn exchanges(folder: &Path) -> Vec<Exchange> {
    serde_json::from_slice(&fs::read(folder.with_extension("json")).unwrap()).unwrap()
}

fn check(folder: &Path) -> Result<()> {
    let (config, files) = read_checkpoint(folder);
    assert!(is_config(&config, &files));
    let model = load(&import(&config, &files)?)?;

    let exchanges = exchanges(folder);
    let ask = |exchange: &Exchange| {
        let inputs = exchange.inputs.iter().map(|it| (&*it.name, Tensor::from_vec(it.shape.clone(), it.data.clone())));
        request(&model, &inputs.collect::<Vec<_>>(), &[])
    };
    let together = run_batch(&model, &exchanges.iter().map(ask).collect::<Result<Vec<_>>>()?);
    for (exchange, answer) in exchanges.iter().zip(together) {
        let (answer, alone) = (answer?, ask(exchange)?);
        ensure!(alone.output_names().eq(exchange.outputs.iter().map(|it| &it.name)), "the outputs have other names");
        ensure!(run_batch(&model, &[alone]).remove(0)? == answer, "a batch changes the bits");
        for (got, Listed { name, shape, data }) in answer.iter().zip(&exchange.outputs) {
            ensure!(got.shape() == shape, "{name} has shape {:?}, not {shape:?}", got.shape());
            let tolerance = 2e-5 * data.iter().fold(1.0, |most, it| it.abs().max(most));
            for (at, (got, want)) in got.data::<f32>().iter().zip(data).enumerate() {
                ensure!((got - want).abs() <= tolerance, "{name} of {shape:?} has {got} at {at}, not {want}");
            }
        }
    }
    Ok(())
}

#[test]
fn every_family_answers_as_transformers_does() {
    let Some(made) = millrace_needs::checkpoints(&[]) else { return };
    let folders: Vec<_> =
        made.path().read_dir().unwrap().map(|it| it.unwrap().path()).filter(|it| it.is_dir()).collect();
    assert!(folders.len() > 60);
    let failure = |folder: &Path| Some(format!("{:?}: {}", folder.file_name()?, check(folder).err()?));
    let failures: Vec<_> = folders.iter().filter_map(|folder| failure(folder)).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
