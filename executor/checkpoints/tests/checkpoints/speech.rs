//! Whisper gives the logits and the tokens of `transformers`, on the cases of `tests/python/make_speech_checkpoints.py`.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use millrace_checkpoints::{CONFIG_FILE, Files, Speech, WEIGHTS_FILE, import, import_step};
use millrace_compiler::{Options, compile};
use millrace_cpu::CpuTarget;
use millrace_cuda::CudaTarget;
use millrace_generation::{
    Batcher, Next, Output, PageMemory, Sampling, Schedule, Source, SpeechRules, Step, StepBudget, Transcriber,
};
use millrace_ir::step::{self, PAGE_TOKENS};
use millrace_ir::{DType, Device, Result, Tensor};
use millrace_media::Tokenizer;
use millrace_ops::fused::Linear;
use millrace_runtime::{Model, Resident};
use millrace_testing::{request, run, run_batch};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::against_transformers::read_checkpoint;
use crate::load;

const CASES: [&str; 5] = ["whisper", "whisper-widened", "whisper-english", "whisper-turbo", "whisper-rules"];
const GENERATION_FILE: &str = "generation_config.json";

#[derive(Deserialize)]
struct Heard {
    samples: Vec<f32>,
    features: Vec<f32>,
    ids: Vec<i64>,
    logits: Vec<f32>,
    replies: Vec<Reply>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
struct Reply {
    prompt: Vec<u32>,
    tokens: Vec<u32>,
    logprobs: Vec<f32>,
    no_speech: f32,
}

impl Reply {
    fn add(&mut self, output: &Output) {
        let Some(chosen) = &output.logprobs else { return };
        self.no_speech = chosen.top.first().map_or(self.no_speech, |top| top.1);
        if output.next != Next::Prompt {
            self.tokens.push(chosen.token);
            self.logprobs.push(chosen.logprob);
        }
    }

    #[track_caller]
    fn assert_like(&self, wanted: &Self) {
        assert_eq!(self.tokens, wanted.tokens, "after {:?}", wanted.prompt);
        assert_near(&self.logprobs, &wanted.logprobs, 3e-5);
        assert_near(&[self.no_speech], &[wanted.no_speech], 3e-5);
    }
}

#[track_caller]
fn assert_near(got: &[f32], wanted: &[f32], tolerance: f32) {
    assert_eq!(got.len(), wanted.len());
    let tolerance = tolerance * wanted.iter().fold(1.0, |most, it| it.abs().max(most));
    for (at, (got, want)) in got.iter().zip(wanted).enumerate() {
        assert!((got - want).abs() <= tolerance, "{got} at {at} is not {want}");
    }
}

fn answers<T: DeserializeOwned>(folder: &Path) -> T {
    serde_json::from_slice(&fs::read(folder.with_extension("json")).unwrap()).unwrap()
}

fn files_of(folder: &Path) -> Files {
    let (config, mut files) = read_checkpoint(folder);
    files.insert(CONFIG_FILE.into(), config);
    files
}

fn speech(files: &Files) -> Result<Speech> {
    Speech::read(files, &Tokenizer::read(files, false)?)
}

fn rules(speech: &Speech) -> Arc<SpeechRules> {
    let &Speech { logits, start, end, no_timestamps, max_initial_timestamp, .. } = speech;
    let (suppressed, suppressed_first) = (speech.suppressed.clone(), speech.suppressed_first.clone());
    let no_speech = speech.no_speech();
    SpeechRules { logits, start, end, no_speech, no_timestamps, suppressed, suppressed_first, max_initial_timestamp }
        .into()
}

fn greedy() -> Sampling {
    Sampling { temperature: 0.0, ..Sampling::default() }
}

struct Memory(Arc<Resident>);

impl PageMemory for Memory {
    fn acquire(&mut self, _: u32) -> bool {
        true
    }

    fn release(&mut self, page: u32) {
        self.0.release(page as usize);
    }
}

/// A step plan, and the windows of sound that it can be given.
struct Listener {
    model: Model,
    speech: Speech,
    windows: Vec<Tensor>,
}

impl Listener {
    fn run(&self, step: &Step, window: usize, cache: &Arc<Resident>) -> Tensor {
        let vector = |elements: &Vec<i64>| Tensor::vector(elements.clone());
        let mut inputs = vec![
            (step::POSITIONS, vector(&step.positions)),
            (step::SEQUENCES, vector(&step.sequences)),
            (step::PAGES, Tensor::from_vec(step.pages_shape.into(), step.pages.clone())),
        ];
        match step.encodes() {
            true => inputs.push((step::SOURCE, self.windows[window].clone())),
            false => inputs.extend([(step::TOKENS, vector(&step.tokens)), (step::ROWS, vector(&step.rows))]),
        }
        let request = request(&self.model, &inputs, &[if step.encodes() { step::ENCODED } else { step::LOGITS }]);
        run_batch(&self.model, &[request.unwrap().with_resident(cache.clone()).unwrap()]).remove(0).unwrap().remove(0)
    }

    /// Decodes windows together in so many pages. It also gives how often the encoder ran.
    fn transcribe(&self, mut jobs: Vec<(usize, Transcriber)>, pages: usize) -> (Vec<Reply>, usize) {
        let cache = Arc::new(Resident::new(self.model.plan(), pages).unwrap());
        let mut batcher = Batcher::new(Memory(cache.clone()), PAGE_TOKENS, pages as u32);
        let positions = self.speech.window_samples / self.speech.timestamp_samples;
        let source = |window: usize| Source { id: window as u64, positions };
        let ids = Vec::from_iter(jobs.iter().map(|job| batcher.add(job.1.sequence(b"", 0, source(job.0))).unwrap()));
        let place = |id| ids.binary_search(&id).unwrap();
        let (mut replies, mut encodings) = (vec![Reply::default(); jobs.len()], 0);
        while let Schedule::Step(step) = batcher.schedule(StepBudget { tokens: 9, rows: 7, may_encode: true }) {
            let logits = self.run(&step, jobs[place(step.members[0])].0, &cache);
            batcher.complete(&step);
            encodings += usize::from(step.encodes());
            for (&id, row) in step.row_sequences.iter().zip(logits.data::<f32>().chunks(self.speech.logits)) {
                let output = jobs[place(id)].1.advance(row).unwrap();
                replies[place(id)].add(&output);
                match output.next {
                    Next::Prompt => {}
                    Next::Token(token) => batcher.push(id, token).unwrap(),
                    Next::Finished(_) => batcher.remove(id),
                }
            }
        }
        (replies, encodings)
    }
}

fn check_logits(folder: &Path, heard: &[Heard]) {
    let (config, files) = read_checkpoint(folder);
    let model = load(&import(&config, &files).unwrap()).unwrap();
    for Heard { features, ids, logits, .. } in heard {
        let inputs = [
            ("input_features", Tensor::from_vec(vec![1, features.len() / 200, 200], features.clone())),
            ("decoder_input_ids", Tensor::from_vec(vec![1, ids.len()], ids.clone())),
        ];
        assert_near(run(&model, &inputs, &[]).unwrap()[0].data(), logits, 2e-5);
    }
}

fn check_tokens(folder: &Path, heard: &[Heard]) {
    let files = files_of(folder);
    let (program, speech) = (import_step(&files[CONFIG_FILE], &files).unwrap(), speech(&files).unwrap());
    let padded = |it: &Heard| [&it.samples[..], &vec![0.0; speech.window_samples - it.samples.len()]].concat();
    let (windows, rules) = (heard.iter().map(padded).map(Tensor::vector).collect(), rules(&speech));
    let listener = Listener { model: load(&program).unwrap(), speech, windows };
    let speech = &listener.speech;

    let wanted =
        Vec::from_iter((0..).zip(heard).flat_map(|(window, it)| it.replies.iter().map(move |it| (window, it))));
    let job = |&(window, Reply { prompt, .. }): &(usize, &Reply)| {
        (window, Transcriber::new(rules.clone(), prompt.clone(), speech.max_reply(prompt.len()), greedy()).unwrap())
    };
    let alone = Vec::from_iter(wanted.iter().map(|it| listener.transcribe(vec![job(it)], 10).0.remove(0)));
    alone.iter().zip(&wanted).for_each(|(got, (_, want))| got.assert_like(want));
    assert_eq!(listener.transcribe(wanted.iter().map(job).collect(), 99), (alone.clone(), heard.len()));
    let interleaved = Vec::from_iter((0..9).map(|at| at % 3 * 3 + at / 3));
    let (tight, encodings) = listener.transcribe(interleaved.iter().map(|&at| job(&wanted[at])).collect(), 12);
    assert!(tight.iter().eq(interleaved.iter().map(|&at| &alone[at])) && encodings > heard.len());

    for (window, Heard { replies, .. }) in heard.iter().enumerate() {
        let languages = Vec::from_iter(speech.languages.iter().map(|language| language.1));
        let detected = (!languages.is_empty()).then(|| {
            let detector = Transcriber::detecting(rules.clone(), languages).unwrap();
            listener.transcribe(vec![(window, detector)], 10).0[0].tokens[0]
        });
        let prompt = [Some(speech.start), speech.language.or(detected), speech.task, Some(speech.no_timestamps)];
        assert_eq!(Vec::from_iter(prompt.into_iter().flatten()), replies[0].prompt);
    }

    let plan = listener.model.plan();
    let head = plan.root.steps.iter().rfind(|step| Linear::of(&step.op).is_some()).unwrap();
    assert_eq!(plan.root.fact(head.inputs[1].unwrap()).dtype == DType::F32, folder.ends_with("whisper"));

    let on_gpu = compile(&program, &Options::default(), &CudaTarget).unwrap();
    assert!(on_gpu.resident.iter().all(|value| value.device != Device::Cpu));
    let refusal = compile(&program, &Options { ranks: 2, ..Options::default() }, &CpuTarget).unwrap_err();
    assert!(refusal.message.contains("ranks is 2"), "{refusal}");
}

fn check_rules(folder: &Path, speech: &Speech) {
    let trials: Vec<(Vec<Vec<f32>>, Reply)> = answers(folder);
    let rules = rules(speech);
    let follow = |rows: &[Vec<f32>], prompt: &[u32], sampling| {
        let mut transcriber = Transcriber::new(rules.clone(), prompt.to_vec(), 20, sampling).unwrap();
        let mut reply = Reply::default();
        rows.iter().for_each(|row| reply.add(&transcriber.advance(row).unwrap()));
        reply
    };
    let (mut pairs, mut varied) = (0, 0);
    for (seed, (rows, wanted)) in (0..).zip(&trials) {
        follow(rows, &wanted.prompt, greedy()).assert_like(wanted);
        pairs += wanted.tokens.windows(2).filter(|pair| pair.iter().all(|&it| it > speech.no_timestamps)).count();

        let warm = || follow(rows, &wanted.prompt, Sampling { temperature: 0.8, seed: Some(seed), ..greedy() });
        let drawn = warm();
        assert_eq!(drawn, warm());
        assert!(drawn.tokens.iter().all(|token| !speech.suppressed.contains(token)));
        // A log-probability is the one before the temperature.
        match drawn.tokens[0] == wanted.tokens[0] {
            true => assert_near(&drawn.logprobs[..1], &wanted.logprobs[..1], 1e-5),
            false => varied += 1,
        }
    }
    assert!(pairs > 40 && (5..35).contains(&varied), "{pairs} {varied}");
}

/// One number that FP16 lacks keeps its matrix in FP32.
fn check_narrowing(folder: &Path) {
    let mut files = files_of(folder);
    let stored = files[WEIGHTS_FILE].clone();
    let (header, tensors) = safetensors::SafeTensors::read_metadata(&stored).unwrap();
    let at = 8 + header + tensors.info("model.decoder.embed_tokens.weight").unwrap().data_offsets.1 - 4;
    let least = 2f32.powi(-24);
    let numbers = [-65_504.0, 3.0 * least, 65_536.0, 1.5 * least, 1.0 + 2f32.powi(-11), f32::INFINITY];
    let narrowings = numbers.map(|number| {
        files.insert(WEIGHTS_FILE.into(), [&stored[..at], &number.to_le_bytes(), &stored[at + 4..]].concat().into());
        let nodes = import_step(&files[CONFIG_FILE], &files).unwrap().graph.nodes;
        nodes.iter().filter(|node| node.op.int("to") == Some(DType::F16.onnx_code())).count()
    });
    assert_eq!(narrowings, [22, 22, 21, 21, 21, 21]);
}

fn check_refusals(folder: &Path) {
    let cases = [
        ("preprocessor_config.json", "dither", json!(0.1)),
        ("preprocessor_config.json", "feature_size", json!(128)),
        ("preprocessor_config.json", "chunk_length", json!(30)),
        ("preprocessor_config.json", "n_fft", json!(401)),
        (GENERATION_FILE, "num_beams", json!(5)),
        (GENERATION_FILE, "repetition_penalty", json!(1.2)),
        (GENERATION_FILE, "no_speech_threshold", json!(0.6)),
        (GENERATION_FILE, "language", json!("millish")),
        (GENERATION_FILE, "task", json!("sing")),
        (GENERATION_FILE, "forced_decoder_ids", json!([[1, 5]])),
        (GENERATION_FILE, "lang_to_id", json!({"<|en|>": 9999})),
        (GENERATION_FILE, "no_timestamps_token_id", json!(0)),
    ];
    for (name, key, value) in cases {
        let mut files = files_of(folder);
        let mut file: Value = serde_json::from_slice(&files[name]).unwrap();
        file[key] = value;
        files.insert(name.into(), file.to_string().into());
        let refusal = speech(&files).unwrap_err().message;
        assert!(refusal.contains(name) && refusal.contains(key), "{refusal}");
    }
}

#[test]
fn whisper_hears_what_transformers_does() {
    let Some(made) = millrace_needs::checkpoints(&CASES) else { return };
    let [checkpoints @ .., rules] = CASES.map(|case| made.path().join(case));
    for folder in &checkpoints {
        println!("{}", folder.display());
        let heard: Vec<Heard> = answers(folder);
        check_logits(folder, &heard);
        check_tokens(folder, &heard);
    }
    check_rules(&rules, &speech(&files_of(&checkpoints[0])).unwrap());
    check_refusals(&checkpoints[0]);
    check_narrowing(&checkpoints[1]);
}
