//! Files as people really have them, and files that are wrong.

use std::cell::Cell;
use std::collections::BTreeMap;

use bytes::Bytes;
use millrace_checkpoints::{Files, INDEX_FILE, WEIGHTS_FILE, import, is_config};
use millrace_ir::{DType, Error, ErrorKind, Program, Result, Tensor, heap};
use millrace_testing::{noise, run};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::load;

/// A checkpoint of one layer, 8 wide.
#[derive(Clone)]
struct Tiny {
    config: Value,
    tensors: BTreeMap<String, (Dtype, Vec<usize>, Bytes)>,
}

impl Tiny {
    fn new(model_type: &str) -> Self {
        let config = json!({"model_type": model_type, "vocab_size": 11, "hidden_size": 8, "intermediate_size": 8,
            "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 6});
        Self { config, tensors: BTreeMap::new() }
    }

    fn bert() -> Self {
        let mut tiny = Self::new("bert");
        for (table, rows) in [("word", 11), ("position", 6), ("token_type", 2)] {
            tiny.put(&format!("embeddings.{table}_embeddings.weight"), &[rows, 8]);
        }
        let linears = ["self.query", "self.key", "self.value", "output.dense"].map(|it| format!("attention.{it}"));
        let linears = linears.iter().map(String::as_str).chain(["intermediate.dense", "output.dense"]);
        let linears = linears.map(|name| (format!("encoder.layer.0.{name}"), &[8, 8][..]));
        let norms = ["embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output"];
        for (name, shape) in linears.chain(norms.map(|name| (format!("{name}.LayerNorm"), &[8][..]))) {
            tiny.put(&format!("{name}.weight"), shape);
            tiny.put(&format!("{name}.bias"), &[8]);
        }
        tiny
    }

    fn llama() -> Self {
        let mut tiny =
            Self::new("llama").with(json!({"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": true}));
        tiny.put("model.embed_tokens.weight", &[11, 8]);
        for name in ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"] {
            tiny.put(&format!("model.layers.0.{name}_proj.weight"), &[8, 8]);
        }
        for name in ["layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"] {
            tiny.put(&format!("model.{name}.weight"), &[8]);
        }
        tiny
    }

    fn put(&mut self, name: &str, shape: &[usize]) {
        let bytes = noise(shape, self.tensors.len() as u64).bytes().unwrap().clone();
        self.tensors.insert(name.to_owned(), (Dtype::F32, shape.to_vec(), bytes));
    }

    fn with(mut self, changes: Value) -> Self {
        if changes.get("model_type").is_some() {
            self.config["architectures"] = Value::Null;
        }
        self.config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        self
    }

    fn renamed(self, rename: impl Fn(&str) -> String) -> Self {
        Self { tensors: self.tensors.into_iter().map(|(name, it)| (rename(&name), it)).collect(), ..self }
    }

    /// A file of the tensors that `keeps` chooses.
    fn file(&self, keeps: impl Fn(&str) -> bool) -> Bytes {
        let kept = self.tensors.iter().filter(|(name, _)| keeps(name));
        let views =
            kept.map(|(name, (dtype, shape, bytes))| (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap()));
        safetensors::serialize(views, None).unwrap().into()
    }

    fn import_with(&self, files: &[(&str, Bytes)]) -> Result<Program> {
        import(self.config.to_string().as_bytes(), &named(files))
    }

    fn import(&self) -> Result<Program> {
        self.import_with(&[(WEIGHTS_FILE, self.file(|_| true))])
    }
}

fn named(files: &[(&str, Bytes)]) -> Files {
    files.iter().map(|(name, file)| ((*name).to_owned(), file.clone())).collect()
}

fn row(ids: &[i64]) -> Tensor {
    Tensor::from_vec(vec![1, ids.len()], ids.to_vec())
}

fn answer(program: Result<Program>) -> Vec<Tensor> {
    run(&load(&program.unwrap()).unwrap(), &[("input_ids", row(&[3, 1, 4]))], &[]).unwrap()
}

#[track_caller]
fn check_refusals<'a>(kind: ErrorKind, cases: impl IntoIterator<Item = (Result<Program>, &'a str)>) {
    let is_right = |error: &Error, naming| error.kind == kind && error.message.contains(naming);
    let wrong = cases.into_iter().map(|(outcome, naming)| (outcome.map(drop), naming));
    let wrong: Vec<_> =
        wrong.filter(|(outcome, naming)| !outcome.as_ref().is_err_and(|it| is_right(it, *naming))).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn a_configuration_is_told_from_other_programs() {
    let weights = named(&[(WEIGHTS_FILE, Bytes::new())]);
    for (program, files, expected) in [
        (&br#"{"model_type": "other"}"#[..], &Files::new(), true),
        (b"\xEF\xBB\xBF\r\n{\"model_type\": \"bert\"}", &Files::new(), true),
        (br#"{"architecture": "resnet18"}"#, &weights, true),
        (br#"{"model_type": "bert",}"#, &weights, true),
        (br#"{"ops": [], "model_type": "bert"}"#, &weights, false),
        (br#"{"inputs": [{"model_type": "bert"}]}"#, &Files::new(), false),
        (b"\x08\x07", &weights, false),
    ] {
        assert_eq!(is_config(program, files), expected, "{}", String::from_utf8_lossy(program));
    }
}

#[test]
fn names_shards_and_spare_files_change_no_answer() {
    let bert = Tiny::bert();
    let expected = answer(bert.import());
    let old =
        |name: &str| format!("bert.{}", name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"));
    let mut pretrained = bert.clone().renamed(old).with(json!({"architectures": ["BertForMaskedLM"]}));
    pretrained.tensors.insert("bert.embeddings.position_ids".into(), (Dtype::I64, vec![1], vec![0; 8].into()));
    assert_eq!(answer(pretrained.import()), expected);

    let shards = [("a.safetensors", bert.file(|it| it < "en")), ("b.safetensors", bert.file(|it| it >= "en"))];
    let dense = ("2_Dense/model.safetensors", bert.file(|_| true));
    assert_eq!(answer(bert.import_with(&[&shards[..], &[dense]].concat())), expected);
    let index = json!({"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}).to_string();
    let spare = [(INDEX_FILE, index.into()), ("consolidated.safetensors", bert.file(|_| true))];
    assert_eq!(answer(bert.import_with(&[&shards[..], &spare].concat())), expected);

    let llama = Tiny::llama();
    let only_head = llama.clone().renamed(|name| name.replace("model.embed_tokens", "lm_head"));
    assert_eq!(answer(only_head.import()), answer(llama.import()));
    let respelt = json!({"architectures": ["LLaMAForCausalLM"], "auto_map": {"AutoTokenizer": ["own.Words", null]}});
    assert_eq!(answer(llama.clone().with(respelt).import()), answer(llama.import()));
}

#[test]
fn a_pooling_module_takes_the_place_of_the_head() {
    let llama = Tiny::llama();
    for (module, output) in [("models.Pooling", "last_hidden_state"), ("models.Transformer", "logits")] {
        let modules = json!([{"path": "first", "type": format!("sentence_transformers.{module}")}]).to_string();
        let (weights, config) = ((WEIGHTS_FILE, llama.file(|_| true)), ("first/config.json", "{}".into()));
        let program = llama.import_with(&[weights, ("modules.json", modules.into()), config]);
        assert_eq!(program.unwrap().outputs[0].name, output);
    }
}

#[test]
fn weights_stay_in_their_file_narrow_and_tied() {
    let mut llama = Tiny::llama();
    llama.tensors.values_mut().for_each(|it| (it.0, it.2) = (Dtype::BF16, it.2.slice(..it.2.len() / 2)));
    let file = llama.file(|_| true);
    let program = llama.import_with(&[(WEIGHTS_FILE, file.clone())]).unwrap();
    let in_file = program.literals.iter().filter(|it| file.as_ptr_range().contains(&it.bytes().unwrap().as_ptr()));
    assert_eq!(in_file.map(|it| it.dtype()).collect::<Vec<_>>(), vec![DType::BF16; llama.tensors.len()]);
}

#[test]
fn only_the_ids_must_be_sent() {
    let model = load(&Tiny::bert().import().unwrap()).unwrap();
    let all = [("input_ids", row(&[3, 1, 4])), ("attention_mask", row(&[1; 3])), ("token_type_ids", row(&[0; 3]))];
    assert_eq!(run(&model, &all[..1], &[]).unwrap(), run(&model, &all, &[]).unwrap());
    for sent in [&all[1..], &[]] {
        assert!(
            run(&model, sent, &[]).unwrap_err().message.contains("'input_ids' (INT64 [batch, sequence]) is missing")
        );
    }
    for ids in [&[11][..], &[3, -1], &[0; 7]] {
        assert!(run(&model, &[("input_ids", row(ids))], &[]).unwrap_err().message.contains("out of range"));
    }
    let negative = [("input_ids", row(&[3])), ("token_type_ids", row(&[-1]))];
    assert!(run(&model, &negative, &[]).unwrap_err().message.contains("out of range"));
    assert_eq!(run(&model, &[("input_ids", row(&[]))], &[]).unwrap()[0].shape(), [1, 0, 8]);
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    let (bert, llama) = (|changes| Tiny::bert().with(changes).import(), |changes| Tiny::llama().with(changes).import());
    let mut bytes = Tiny::llama();
    bytes.tensors.insert("model.norm.weight".into(), (Dtype::I8, vec![8], vec![0; 8].into()));
    let phi3 = json!({"model_type": "phi3", "auto_map": {"AutoModelForCausalLM": "own.Model"},
        "rope_scaling": {"type": "yarn", "factor": 2}});
    check_refusals(
        ErrorKind::Unsupported,
        [
            (bert(json!({"model_type": "gristmill"})), "\"gristmill\", which is not supported; the families are bert,"),
            (bert(json!({"model_type": null})), "optimum-cli export onnx"),
            (bert(json!({"hidden_act": "wobble"})), "config.json: 'hidden_act' is \"wobble\""),
            (bert(json!({"position_embedding_type": "alibi"})), "alibi"),
            (bert(json!({"is_decoder": true})), "is_decoder"),
            (bert(json!({"add_cross_attention": true})), "add_cross_attention"),
            (bert(json!({"pruned_heads": {"0": [1]}})), "pruned_heads"),
            (bert(json!({"architectures": ["BertForMultipleChoice"]})), "BertForMultipleChoice"),
            (bert(json!({"architectures": ["BertLMHeadModel"]})), "BertLMHeadModel"),
            (bert(json!({"model_type": "mpnet", "relative_attention_num_buckets": 16})), "num_buckets"),
            (bert(json!({"model_type": "modernbert", "rope_parameters": {"rope_theta": 5}})), "each type of layer"),
            (llama(json!({"architectures": ["LlamaForSequenceClassification"]})), "LlamaForSequenceClassification"),
            (llama(json!({"quantization_config": {"quant_method": "awq"}})), "awq"),
            (llama(json!({"is_causal": false})), "is_causal"),
            (llama(json!({"use_bidirectional_attention": true})), "use_bidirectional_attention"),
            (llama(json!({"rope_scaling": {"type": "dynamic", "factor": 2}})), "rope_scaling: 'type' is \"dynamic\""),
            (llama(json!({"rope_parameters": {"rope_type": "longrope"}})), "longrope"),
            (llama(json!({"rope_parameters": {"mrope_section": [1, 1]}})), "mrope_section"),
            (llama(json!({"partial_rotary_factor": 0.5})), "'partial_rotary_factor' is 0.5"),
            (llama(json!({"model_type": "qwen2", "layer_types": ["linear_attention"]})), "linear_attention"),
            (llama(json!({"model_type": "mistral", "layer_types": ["full_attention"]})), "layer_types"),
            (llama(json!({"model_type": "gemma3_text", "attn_logit_softcapping": 50})), "attn_logit_softcapping"),
            (llama(phi3), "yarn"),
            (llama(json!({"architectures": ["LlamaEncoderModel"]})), "LlamaEncoderModel"),
            (llama(json!({"architectures": ["BertModel"]})), "must be Llama and then"),
            (llama(json!({"auto_map": {"AutoModel": "own.Model"}})), "auto_map"),
            (llama(json!({"configuration_files": ["config.4.0.0.json"]})), "configuration_files"),
            (bytes.import_with(&[("adapter_config.json", Bytes::new())]), "adapter"),
            (bytes.import(), "'model.norm.weight' is I8"),
            (bytes.import_with(&[("adapter_model.safetensors", Bytes::new())]), "adapter"),
        ],
    );
}

#[test]
fn a_wrong_configuration_is_refused_by_name() {
    let (bert, llama) = (|changes| Tiny::bert().with(changes).import(), |changes| Tiny::llama().with(changes).import());
    check_refusals(
        ErrorKind::InvalidProgram,
        [
            (bert(json!({"num_hidden_layers": 2})), "no tensor 'encoder.layer.1.attention.self.query.weight'"),
            (
                bert(json!({"vocab_size": 12})),
                "word_embeddings.weight' has shape [11, 8], but config.json asks for [12, 8]",
            ),
            (bert(json!({"architectures": ["BertForTokenClassification"]})), "no tensor 'classifier.weight'"),
            (bert(json!({"num_hidden_layers": 1e9})), "'num_hidden_layers' is 1000000000.0, but must be"),
            (bert(json!({"hidden_size": u64::MAX})), "hidden_size"),
            (bert(json!({"hidden_size": "8"})), "hidden_size"),
            (bert(json!({"num_attention_heads": 0})), "num_attention_heads"),
            (bert(json!({"num_attention_heads": 3})), "is 3, which does not divide 8"),
            (bert(json!({"layer_norm_eps": -1})), "layer_norm_eps"),
            (llama(json!({"tie_word_embeddings": false})), "no tensor 'lm_head.weight'"),
            (llama(json!({"num_key_value_heads": 3})), "num_key_value_heads"),
            (llama(json!({"head_dim": 1 << 24})), "rotates 16777216"),
            (llama(json!({"rope_scaling": {"rope_type": "linear"}})), "'factor' is missing"),
            (llama(json!({"model_type": "qwen2", "layer_types": []})), "a list of 1 strings"),
            (
                import(b"{\n\"model_type\": \"bert\",}", &Files::new()),
                "config.json is damaged: trailing comma at line 2",
            ),
        ],
    );
}

#[test]
fn wrong_files_are_named_for_what_they_are() {
    let bert = Tiny::bert();
    let whole = bert.file(|_| true);
    let as_weights = |file: &[u8]| bert.import_with(&[(WEIGHTS_FILE, Bytes::copy_from_slice(file))]);
    let header = |text: &str| as_weights(&[&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat());
    // Each of these is as large as the crate lets a tensor be, and together they reach the end of the addresses.
    let vast = (0..8u64).map(|at| {
        let len = u64::MAX / 8;
        (at.to_string(), json!({"dtype": "U8", "shape": [len], "data_offsets": [at * len, (at + 1) * len]}))
    });
    let index = json!({"weight_map": {"x": "gone.safetensors"}}).to_string();
    check_refusals(
        ErrorKind::InvalidProgram,
        [
            (bert.import_with(&[]), "upload model.safetensors"),
            (bert.import_with(&[("pytorch_model.bin", Bytes::new())]), "pytorch_model.bin is a pickle"),
            (bert.import_with(&[(INDEX_FILE, index.into())]), "'gone.safetensors'"),
            (bert.import_with(&[(INDEX_FILE, "{}".into())]), "index.json is damaged"),
            (bert.import_with(&[("a.safetensors", whole.clone()), ("b.safetensors", whole.clone())]), "another file"),
            (as_weights(b"PK\x03\x04\0\0\x08\x08\0\0"), "model.safetensors: it is a pickle"),
            (as_weights(b"version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
            (as_weights(b"<!DOCTYPE html>"), "no safetensors file"),
            (as_weights(b""), "cut short"),
            (as_weights(&whole[..100]), "cut short"),
            (as_weights(&whole[..whole.len() - 1]), "cut short"),
            (header("{"), "damaged"),
            (
                header(r#"{"x": {"dtype": "F32", "shape": [4294967296, 4294967296], "data_offsets": [0, 0]}}"#),
                "damaged",
            ),
            (header(&Value::Object(vast.collect()).to_string()), "cut short"),
        ],
    );
}

#[test]
fn no_damage_makes_it_panic() {
    let mut random = fastrand::Rng::with_seed(7);
    let mut refused = 0;
    for tiny in [Tiny::bert(), Tiny::llama().with(json!({"rope_scaling": {"rope_type": "yarn", "factor": 2}}))] {
        for _ in 0..300 {
            let mut files = [tiny.config.to_string().into_bytes(), tiny.file(|_| true).to_vec()];
            let file = &mut files[random.usize(..2)];
            let at = random.usize(..file.len().min(1000));
            file[at] = random.choice(*b"0123456789-e.\"[{,\0\xFF").unwrap();
            let [config, weights] = files;
            let outcome = import(&config, &named(&[(WEIGHTS_FILE, weights.into())])).and_then(|it| load(&it));
            refused += usize::from(outcome.is_err_and(|error| {
                assert_ne!(error.kind, ErrorKind::Internal, "{error}");
                true
            }));
        }
    }
    assert!((300..600).contains(&refused), "{refused}");
}

struct Allowance(Cell<usize>);

impl heap::Budget for Allowance {
    fn take(&self, bytes: usize) -> Result<()> {
        self.0.set(self.0.get().checked_sub(bytes).ok_or_else(|| Error::too_large("no room"))?);
        Ok(())
    }
}

#[test]
fn importing_reserves_what_it_takes() {
    let plain = Tiny::bert();
    let mut deep = Tiny::bert().with(json!({"num_hidden_layers": 200}));
    for layer in 1..200 {
        deep.tensors.extend(plain.clone().renamed(|name| name.replace(".0.", &format!(".{layer}."))).tensors);
    }
    let keys = Value::Object((0..50_000).map(|key| (key.to_string(), json!(0))).collect());
    let nested = format!(r#"{{"x": [{}0]}}"#, format!("{}{},", "[".repeat(100), "]".repeat(100)).repeat(1000));
    let nested = Bytes::from([&(nested.len() as u64).to_le_bytes(), nested.as_bytes()].concat());
    for (tiny, weights) in [
        (deep.clone(), deep.file(|_| true)),
        (plain.clone().with(keys), plain.file(|_| true)),
        (plain.clone().with(json!({"architectures": vec!["a"; 70_000]})), plain.file(|_| true)),
        (plain.clone(), nested),
    ] {
        let (config, files) = (tiny.config.to_string(), named(&[(WEIGHTS_FILE, weights)]));
        let within = |bytes| {
            let work = || is_config(config.as_bytes(), &files) && import(config.as_bytes(), &files).is_ok();
            heap::within(&Allowance(Cell::new(bytes)), work)
        };
        heap::take_overdraft();
        within(usize::MAX).unwrap();
        assert!(heap::take_overdraft() <= heap::FREE_BYTES);
        assert_eq!(within(1 << 20).unwrap_err().message, "no room");
    }
}
