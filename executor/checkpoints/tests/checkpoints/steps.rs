//! A step program gives a whole program's logits, and the same bits however its tokens are shared out among steps.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;
use millrace_checkpoints::import_step;
use millrace_compiler::{Options, Quantize, compile};
use millrace_cpu::{Cpu, CpuTarget};
use millrace_cuda::CudaTarget;
use millrace_ir::step::{self, PAGE_TOKENS};
use millrace_ir::{Device, Plan, Program, Result, Tensor, ensure};
use millrace_runtime::{Model, Prepared, Request, Resident};
use millrace_testing::mock_device::MockDevice;
use millrace_testing::{difference, explained, request, run_batch};

use crate::against_transformers::{exchanges, read_checkpoint};

/// The inputs of one step.
#[derive(Default)]
pub struct Step {
    tokens: Vec<i64>,
    positions: Vec<i64>,
    sequences: Vec<i64>,
    pages: Vec<Vec<i64>>,
    rows: Vec<i64>,
}

impl Step {
    pub fn request(&self, model: &Model, cache: &Arc<Resident>) -> Result<Request> {
        let inputs = [
            (step::TOKENS, Tensor::vector(self.tokens.clone())),
            (step::POSITIONS, Tensor::vector(self.positions.clone())),
            (step::SEQUENCES, Tensor::vector(self.sequences.clone())),
            (step::PAGES, Tensor::from_vec(vec![self.pages.len(), self.pages[0].len()], self.pages.concat())),
            (step::ROWS, Tensor::vector(self.rows.clone())),
        ];
        request(model, &inputs, &[step::LOGITS])?.with_resident(cache.clone())
    }

    pub fn run(&self, model: &Model, cache: &Arc<Resident>) -> Result<Tensor> {
        Ok(run_batch(model, &[self.request(model, cache)?]).remove(0)?.remove(0))
    }

    /// All of one sequence, in the first pages.
    pub fn whole(tokens: &[i64]) -> Self {
        let all: Vec<_> = (0..tokens.len() as i64).collect();
        let pages = vec![(0..tokens.len().div_ceil(PAGE_TOKENS) as i64).collect()];
        Self { tokens: tokens.to_vec(), positions: all.clone(), sequences: vec![0; all.len()], pages, rows: all }
    }

    /// Some of its tokens, with the logits of all or of none.
    pub fn part(&self, tokens: Range<usize>, wants_logits: bool) -> Self {
        let rows = (0..tokens.len() as i64).filter(|_| wants_logits).collect();
        let [tokens, positions, sequences] =
            [&self.tokens, &self.positions, &self.sequences].map(|all| all[tokens.clone()].to_vec());
        Self { tokens, positions, sequences, pages: self.pages.clone(), rows }
    }
}

fn load(program: &Program, threads: usize) -> Result<Model> {
    let plan = compile(program, &Options::default(), &CpuTarget)?;
    Prepared::new(Arc::new(plan), &Cpu::new(threads))?.load_in_memory(program)
}

pub fn cache(model: &Model) -> Arc<Resident> {
    Arc::new(Resident::new(&model.plan().outline(), 32).unwrap())
}

/// Runs sequences side by side in shuffled pages: in odd chunks, and then token by token.
fn check_interleaved(rng: &mut Rng, model: &Model, texts: &[Vec<i64>], logits: &[Tensor]) -> Result<()> {
    let (cache, columns) = (cache(model), texts[0].len().div_ceil(PAGE_TOKENS));
    let mut free: Vec<_> = (0..cache.max_pages() as i64).collect();
    rng.shuffle(&mut free);
    let mut done = vec![0; texts.len()];
    while texts.iter().zip(&done).any(|(text, &done)| done < text.len()) {
        let (mut step, mut expected, wants_logits) = (Step::default(), Vec::new(), rng.u8(..4) > 0);
        for (index, (text, done)) in texts.iter().zip(&mut done).enumerate() {
            let count = if *done + 5 < text.len() { rng.usize(..20).min(text.len() - 5 - *done) } else { 1 };
            for (position, &token) in text.iter().enumerate().skip(*done).take(count) {
                if wants_logits && rng.u8(..4) > 0 {
                    step.rows.push(step.tokens.len() as i64);
                    let width = logits[index].shape()[1];
                    expected.extend_from_slice(&logits[index].data::<f32>()[position * width..][..width]);
                }
                step.tokens.push(token);
                step.positions.push(position as i64);
                step.sequences.push(index as i64);
                *done += 1;
            }
            let mut table = free[index * columns..][..done.div_ceil(PAGE_TOKENS)].to_vec();
            table.resize(columns, -1);
            step.pages.push(table);
        }
        let expected = Tensor::from_vec(vec![step.rows.len(), logits[0].shape()[1]], expected);
        ensure!(step.run(model, &cache)? == expected, "other bits at positions {:?}", step.positions);
    }
    Ok(())
}

fn check(folder: &Path) -> Result<()> {
    let (config, files) = read_checkpoint(folder);
    let (program, exchange) = (import_step(&config, &files)?, exchanges(folder).remove(0));
    let (model, threaded) = (load(&program, 1)?, load(&program, 3)?);
    // The first row has no padding.
    let (ids, wanted) = (&exchange.inputs[0], &exchange.outputs[0]);
    let text = ids.data[..ids.shape[1]].to_vec();
    let texts = [text.clone(), text.iter().rev().copied().collect(), text[3..20].to_vec()];
    let logits = texts.iter().map(|text| Step::whole(text).run(&model, &cache(&model))).collect::<Result<Vec<_>>>()?;
    ensure!(logits[0].shape() == &wanted.shape[1..], "the logits have shape {:?}", logits[0].shape());
    let tolerance = 2e-5 * wanted.data.iter().fold(1.0, |most, it| it.abs().max(most));
    for (at, (got, want)) in logits[0].data::<f32>().iter().zip(&wanted.data).enumerate() {
        ensure!((got - want).abs() <= tolerance, "the logits have {got} at {at}, not {want}");
    }
    for (seed, model) in (0..).zip([&model, &threaded]) {
        check_interleaved(&mut Rng::with_seed(seed), model, &texts, &logits)?;
    }

    let is_gemma = folder.to_string_lossy().contains("gemma");
    let count = |op: &str| model.plan().root.steps.iter().filter(|step| step.op.name == op).count();
    ensure!(count("PagedAttention") == model.plan().resident.len(), "a layer has no cache");
    ensure!(count("Attention") + count("MatMul") + count("Transpose") == 0, "a layer is not fused");
    ensure!(
        count("Cos") == count("Sin") && count("Cos") <= 1 + usize::from(is_gemma),
        "angles are made for each layer"
    );
    ensure!(explained(&model).steps.iter().any(|step| step.op == "PagedAttention"), "the plan is not explained");

    let quantized = compile(&program, &Options { quantize: Quantize::Int8, ..Options::default() }, &CpuTarget)?;
    let page_bytes = |plan: &Plan| plan.resident.iter().map(|value| value.page_bytes()).sum::<usize>();
    ensure!(2 * page_bytes(&quantized) == page_bytes(model.plan()), "quantising left the cache wide");

    let for_gpu = compile(&program, &Options::default(), &CudaTarget)?.root;
    let on_host = for_gpu.steps.iter().filter(|step| step.op.writes_resident() && for_gpu.device(step) == Device::Cpu);
    ensure!(on_host.count() == 0, "a cache is not on the GPU");
    let device = MockDevice::load_program(&program, &Cpu::new(1));
    let beside = cache(&device.model);
    let run = |step: Step| device.run(&[step.request(&device.model, &beside)?]).remove(0);
    ensure!(run(Step { rows: Vec::new(), ..Step::whole(&text) })?[0].view().is_empty(), "there are logits for no row");
    let placed = run(Step::whole(&text))?;
    ensure!(!device.launches.borrow().is_empty(), "the device did nothing");
    ensure!(difference(&placed, &logits[..1]).is_none(), "the logits differ beside a device");
    Ok(())
}

#[test]
fn every_decoder_steps_to_the_logits_of_transformers() {
    let families = ["llama", "mistral", "qwen2", "qwen3", "gemma3_text", "phi3", "gpt2"];
    let heads = families.map(|family| format!("{family}CausalLM"));
    let variants = ["llama-biases", "llama-llama3", "llama-yarn", "gemma3-capped", "gpt2-untied"];
    let cases: Vec<_> = heads.iter().map(String::as_str).chain(variants).collect();
    let Some(made) = millrace_needs::checkpoints(&cases) else { return };
    let failure = |case: &&str| Some(format!("{case}: {}", check(&made.path().join(case)).err()?));
    let failures: Vec<_> = cases.iter().filter_map(failure).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn what_cannot_step_is_refused() {
    let Some(made) = millrace_needs::checkpoints(&["bert", "llama", "gemma3-capped", "gpt2CausalLM"]) else { return };
    let read = |case: &str| read_checkpoint(&made.path().join(case));
    let refuses = |outcome: Result<()>, words: &str| {
        let message = outcome.unwrap_err().message;
        assert!(message.contains(words), "{message}");
    };
    for ((config, files), words) in [(read("bert"), "no language-model head"), (read("llama"), "lm_head.weight")] {
        refuses(import_step(&config, &files).map(drop), words);
    }
    let (config, files) = read("gemma3-capped");
    let mut config: serde_json::Value = serde_json::from_slice(&config).unwrap();
    config["use_bidirectional_attention"] = true.into();
    refuses(import_step(config.to_string().as_bytes(), &files).map(drop), "attend to later ones");

    let (config, files) = read("gpt2CausalLM");
    let program = import_step(&config, &files).unwrap();
    let (model, one) = (load(&program, 1).unwrap(), || Step::whole(&[5]));
    let far = Step { positions: vec![4000], pages: vec![vec![0; 256]], ..one() };
    let [late, negative] = [1, -1].map(|row| Step { rows: vec![row], ..one() });
    refuses(far.run(&model, &cache(&model)).map(drop), "wpe");
    for step in [late, negative, Step::whole(&[-1]), Step { positions: vec![-1], ..one() }] {
        refuses(step.run(&model, &cache(&model)).map(drop), "out of range");
    }
}
