//! Paged decoders on several ranks.

use std::sync::Arc;

use millrace_compiler::Options;
use millrace_ir::step;
use millrace_runtime::Resident;
use millrace_testing::group::Ranks;
use millrace_testing::{difference, request};

use super::decoders::{Decoder, LAYERS, VOCABULARY};
use super::{Stepper, integers, layers};

#[test]
fn each_rank_attends_over_its_own_heads_and_a_layer_that_does_not_divide_is_whole() {
    let forms = [Decoder::gpt2(), Decoder::llama(), Decoder::standard(), Decoder::group_query(), Decoder::multi_head()];
    for (form, decoder) in forms.into_iter().enumerate() {
        let (source, ranks) = (decoder.source(), [2, 4, 2, 4, 3][form]);
        let (one, options) = (Stepper::new(&source), Options { paged: true, ..Options::default() });
        let several = Ranks::load(&source.import().unwrap(), ranks as u32, &options).unwrap();
        let caches = Vec::from_iter(several.0.iter().map(|it| Arc::new(Resident::new(it.plan(), 2).unwrap())));
        for positions in [0..15, 15..18, 18..19] {
            let tokens = Vec::from_iter(positions.clone().map(|at| [at * 7 % VOCABULARY, at, 0]));
            let inputs = [
                (step::TOKENS, integers(tokens.iter().map(|token| token[0]))),
                (step::POSITIONS, integers(positions)),
                (step::SEQUENCES, integers(vec![0; tokens.len()])),
                (step::PAGES, integers([1, 0]).reshaped(vec![1, 2]).unwrap()),
                (step::ROWS, integers([tokens.len() - 1])),
            ];
            let want = [one.step(&tokens, &[tokens.len() - 1]).unwrap()];
            let ask =
                |rank: usize, model: &_| request(model, &inputs, &[step::LOGITS])?.with_resident(caches[rank].clone());
            for answer in several.run_each(ask).0 {
                assert_eq!(difference(&answer.unwrap(), &want), None, "form {form}");
            }
        }
        let plan = several.0[0].plan();
        let heads = if ranks == 3 { [4, decoder.key_heads] } else { [4 / ranks, decoder.key_heads.div_ceil(ranks)] };
        assert_eq!(
            Vec::from_iter(layers(plan).iter().map(|it| [it.heads, it.key_heads])),
            [heads; LAYERS],
            "form {form}"
        );
        assert_eq!(plan.unsharded.iter().any(|note| note.contains("heads do not divide")), ranks == 3, "form {form}");
    }
}
