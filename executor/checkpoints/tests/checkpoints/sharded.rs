//! A checkpoint gives on several ranks what it gives on one, and each rank has only its own heads' cache.

use std::path::Path;

use millrace_checkpoints::{import, import_step};
use millrace_compiler::{Options, Quantize, compile};
use millrace_cpu::{Cpu, CpuTarget};
use millrace_ir::{Program, Result, Tensor, ensure};
use millrace_ops::collective::Collective;
use millrace_ops::fused::PagedAttention;
use millrace_runtime::Prepared;
use millrace_testing::group::Ranks;
use millrace_testing::{difference, explained, run};

use crate::against_transformers::{exchanges, read_checkpoint};
use crate::load;
use crate::steps::{Step, cache};

const LAYERS: usize = 3;

fn count(issued: &[Collective], name: &str) -> usize {
    issued.iter().filter(|it| it.kind.name() == name).count()
}

fn text() -> Vec<i64> {
    (0..37).map(|index| index * 17 % 61).collect()
}

/// The logits of the later tokens of [`text`], which come in chunks and then alone, with the last step's collectives.
fn generate(ranks: &Ranks) -> Result<(Tensor, Vec<Collective>)> {
    let (whole, caches) = (Step::whole(&text()), Vec::from_iter(ranks.0.iter().map(cache)));
    let (mut logits, mut issued) = (Vec::new(), Vec::new());
    for tokens in [0..9, 9..31, 31..32, 32..33, 33..37] {
        let step = whole.part(tokens.clone(), tokens.start > 0);
        let mut answers;
        (answers, issued) = ranks.run_each(|rank, model| step.request(model, &caches[rank]));
        ensure!(answers.iter().all(|answer| *answer == answers[0]), "the ranks differ");
        logits.extend_from_slice(answers.remove(0)?[0].data::<f32>());
    }
    Ok((Tensor::vector(logits), issued))
}

fn check_whole(folder: &Path, ranks: u32) -> Result<()> {
    let (config, files) = read_checkpoint(folder);
    let (program, ids) = (import(&config, &files)?, exchanges(folder).remove(0).inputs.remove(0));
    let inputs = [("input_ids", Tensor::from_vec(ids.shape, ids.data))];
    let sharded = Ranks::load(&program, ranks, &Options::default())?;
    let (want, (answers, issued)) = (run(&load(&program)?, &inputs, &[])?, sharded.run(&inputs, &[]));
    for answer in answers {
        ensure!(difference(&answer?, &want).is_none(), "the whole program's answer differs");
    }
    ensure!(count(&issued, "AllReduce") >= LAYERS, "it has only {} all-reduces", count(&issued, "AllReduce"));
    Ok(())
}

/// `heads` are each rank's, of queries and of keys.
fn check_steps(folder: &Path, ranks: u32, heads: [usize; 2]) -> Result<()> {
    let (config, files) = read_checkpoint(folder);
    let program = import_step(&config, &files)?;
    let [one, several] = [1, ranks].map(|ranks| Ranks::load(&program, ranks, &Options::default()));
    let (one, several) = (one?, several?);
    let ((want, _), (got, issued)) = (generate(&one)?, generate(&several)?);
    ensure!(difference(&[got], &[want]).is_none(), "the logits differ");
    for model in &several.0 {
        let layers = model.plan().root.steps.iter().filter_map(|step| PagedAttention::of(&step.op));
        let layers = Vec::from_iter(layers.map(|layer| [layer.heads, layer.key_heads]));
        ensure!(layers == [heads; LAYERS], "a rank has the heads {layers:?}");
    }
    // Beside those of the layers, the table may have an all-reduce and the head an all-gather.
    let (sums, gathers) = (count(&issued, "AllReduce"), count(&issued, "AllGather"));
    ensure!((2 * LAYERS..=2 * LAYERS + 1).contains(&sums), "it has {sums} all-reduces");
    // A single head of keys is no part of the block, and in so small a model is heavy enough to be split by columns.
    let has_one_head = one.0[0].plan().resident == several.0[0].plan().resident && heads[1] == 1;
    ensure!(gathers <= 1 || has_one_head, "it has {gathers} all-gathers");
    let [whole, share] = [&one, &several].map(|ranks| explained(&ranks.0[0]).weights_bytes as f64);
    ensure!(share / whole < 1.0 / f64::from(ranks) + 0.25, "a rank holds {share} bytes of {whole}");
    check_whole(folder, ranks)
}

/// Plans with one key have one file of weights, which is mapped once.
fn check_one_copy(folder: &Path, ranks: u32) -> Result<()> {
    let (config, files) = read_checkpoint(folder);
    let key = |program: Program| -> Result<_> {
        let plan = compile(&program, &Options { rank: ranks - 1, ranks, ..Options::default() }, &CpuTarget)?;
        Ok(Prepared::new(plan.into(), &Cpu::new(1))?.weights_key().to_owned())
    };
    ensure!(key(import(&config, &files)?)? == key(import_step(&config, &files)?)?, "each plan has its own weights");
    Ok(())
}

/// Ranks quantise in other groups than one rank does, so each is compared with the exact answer.
fn check_quantised(folder: &Path) -> Result<()> {
    let (config, files) = read_checkpoint(folder);
    let program = import_step(&config, &files)?;
    let logits = |ranks, quantize| -> Result<_> {
        let ranks = Ranks::load(&program, ranks, &Options { quantize, ..Options::default() })?;
        Ok((generate(&ranks)?.0, explained(&ranks.0[0]).weights_bytes))
    };
    let (exact, exact_bytes) = logits(2, Quantize::None)?;
    let error =
        |got: &Tensor| got.data::<f32>().iter().zip(exact.data::<f32>()).map(|(a, b)| (a - b).abs()).sum::<f32>();
    for quantize in [Quantize::Int8, Quantize::Int4] {
        let ((one, _), (two, bytes)) = (logits(1, quantize)?, logits(2, quantize)?);
        ensure!(error(&two) > 0.0 && error(&two) < 2.0 * error(&one), "{quantize:?} is further off on two ranks");
        ensure!(bytes < exact_bytes, "{quantize:?} saves nothing");
    }
    Ok(())
}

#[test]
fn checkpoints_on_several_ranks_answer_as_on_one() {
    let decoders = [
        ("llamaCausalLM", 2, [2, 1]),
        ("llama-biases", 2, [2, 1]),
        ("llama-odd-groups", 2, [3, 3]),
        ("llama-odd-groups", 3, [2, 1]),
        ("llama-odd-groups", 6, [1, 1]),
        ("mistralCausalLM", 4, [1, 1]),
        ("qwen2CausalLM", 2, [2, 1]),
        ("qwen3CausalLM", 2, [2, 1]),
        ("qwen3CausalLM", 4, [1, 1]),
        ("gemma3_textCausalLM", 2, [2, 1]),
        ("phi3CausalLM", 2, [2, 1]),
        ("gpt2CausalLM", 4, [1, 1]),
    ];
    let encoders = ["bert", "distilbertTokenClassification", "robertaSequenceClassification", "mpnet", "modernbert"];
    let mut cases = Vec::from_iter(decoders.iter().map(|case| case.0).chain(encoders));
    cases.dedup();
    let Some(made) = millrace_needs::checkpoints(&cases) else { return };
    let folder = |case: &str| made.path().join(case);
    let outcomes = decoders.map(|(case, ranks, heads)| (case, ranks, check_steps(&folder(case), ranks, heads)));
    let outcomes = outcomes.into_iter().chain(encoders.map(|case| (case, 2, check_whole(&folder(case), 2))));
    let outcomes = outcomes.chain([("quantised", 2, check_quantised(&folder("llama-odd-groups")))]);
    let shared = [("qwen2CausalLM", 1), ("qwen2CausalLM", 2), ("qwen3CausalLM", 4), ("llama-odd-groups", 3)];
    let outcomes = outcomes.chain(shared.map(|(case, ranks)| (case, ranks, check_one_copy(&folder(case), ranks))));
    let failures = outcomes.filter_map(|(case, ranks, outcome)| Some(format!("{case} on {ranks}: {}", outcome.err()?)));
    let failures = Vec::from_iter(failures);
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
