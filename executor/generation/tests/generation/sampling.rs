//! Options, log-probabilities and the ends of a reply. The filters are compared with a full sort in their own file.

use millrace_generation::*;
use millrace_ir::ErrorKind;

use crate::support::*;

fn request(options: Options) -> Request {
    Request::completion(vocabulary(), vec![1, 2, 3], options).unwrap()
}

#[test]
fn each_slip_names_its_field() {
    type Slip = fn(&mut Options);
    let slips: [(&str, Slip); 13] = [
        ("temperature", |it| it.sampling.temperature = -1.0),
        ("temperature", |it| it.sampling.temperature = f32::NAN),
        ("top_p", |it| it.sampling.top_p = 2.0),
        ("min_p", |it| it.sampling.min_p = -0.1),
        ("frequency_penalty", |it| it.sampling.frequency_penalty = 2.5),
        ("presence_penalty", |it| it.sampling.presence_penalty = -2.5),
        ("repetition_penalty", |it| it.sampling.repetition_penalty = 0.0),
        ("logit_bias", |it| it.sampling.logit_bias = [(TOKENS as u32, 1.0)].into()),
        ("logit_bias", |it| it.sampling.logit_bias = [(1, 101.0)].into()),
        ("stop_token_ids", |it| it.stop_token_ids = vec![999_999]),
        ("stop", |it| it.stop = vec![String::new()]),
        ("stop", |it| it.stop = vec!["a".into(); 1000]),
        ("logprobs", |it| it.logprobs = Some(21)),
    ];
    for (field, slip) in slips {
        let mut options = Options::default();
        slip(&mut options);
        assert_refused(Request::completion(vocabulary(), vec![1], options), &format!("{field}: "));
    }
    for prompt in [vec![], vec![LOGITS as u32]] {
        assert_refused(Request::completion(vocabulary(), prompt, greedy()), "prompt: ");
    }
}

#[test]
fn log_probabilities_are_the_models_own_for_the_prompt_too() {
    let mut random = fastrand::Rng::with_seed(1);
    let sampling = Sampling { temperature: 0.5, top_k: 2, logit_bias: [(7, 100.0)].into(), ..Sampling::default() };
    let request = request(Options { sampling, logprobs: Some(5), echo: true, ..Options::default() });
    assert_eq!(request.sequence(b"", 0).first_row, 0);
    let mut generator = request.choice(0);
    for (next, token) in [(Next::Prompt, 2), (Next::Prompt, 3), (Next::Token(7), 7)] {
        let logits: Vec<f32> = (0..LOGITS).map(|_| random.f32() * 30.0 - 10.0).collect();
        let total = logits.iter().map(|&it| f64::from(it).exp()).sum::<f64>().ln();
        let mut ranked: Vec<u32> = (0..TOKENS as u32).collect();
        ranked.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));

        let output = generator.advance(&logits).unwrap();
        let got = output.logprobs.unwrap();
        assert_eq!((output.next, got.token), (next, token));
        assert!(got.top.iter().map(|it| &it.0).eq(&ranked[..5]));
        for (id, logprob) in got.top.into_iter().chain([(token, got.logprob)]) {
            assert!((f64::from(logprob) - (f64::from(logits[id as usize]) - total)).abs() < 2e-6);
        }
    }
    assert_eq!(generator.completion_tokens(), 1);
}

#[test]
fn a_seed_gives_each_choice_its_own_words_every_time() {
    let seeded = request(Options { sampling: Sampling { seed: Some(7), ..Sampling::default() }, ..Options::default() });
    let letters = || (0..LOGITS).map(|id| if (97..123).contains(&id) || id >= TOKENS { 0.0 } else { -99.0 }).collect();
    let [first, again, second] = [0, 0, 1].map(|index| run(seeded.choice(index), letters).content());
    assert!(first == again && first != second && second.len() == 16);
    assert_eq!(first, "pkzcntndvtfmumss", "a seed's words must not change between releases");
}

#[test]
fn bad_logits_are_an_error() {
    for (place, bad) in [(0, f32::NAN), (100, f32::NAN), (TOKENS - 1, f32::NAN), (40, f32::INFINITY)] {
        for options in [greedy(), Options::default()] {
            let mut logits = favouring(5, LOGITS);
            logits[place] = bad;
            assert_eq!(request(options).choice(0).advance(&logits).unwrap_err().kind, ErrorKind::ExecutionFailed);
        }
    }
    assert!(request(greedy()).choice(0).advance(&[f32::NEG_INFINITY; LOGITS]).is_err());
    assert!(request(greedy()).choice(0).advance(&[0.0; 3]).is_err());
}

#[test]
fn a_reply_ends_at_an_end_token_or_at_its_limit() {
    let cases = [
        (greedy(), "a", FinishReason::Stop),
        (Options { max_tokens: 2, ..greedy() }, "a", FinishReason::Stop),
        (Options { max_tokens: 1, ..greedy() }, "a", FinishReason::Length),
        (Options { max_tokens: 0, ..greedy() }, "", FinishReason::Length),
        (Options { max_tokens: 9, ignore_eos: true, ..greedy() }, "abc", FinishReason::Length),
        (Options { stop_token_ids: vec![99], ignore_eos: true, ..greedy() }, "ab", FinishReason::Stop),
    ];
    for (options, content, reason) in cases {
        let reply = say(&request(options), &[97, END, 98, 99]);
        assert_eq!((&reply.content()[..], reply.reason), (content, reason));
    }
}

#[test]
fn requests_and_generators_can_cross_threads() {
    let (request, tokens) = (request(greedy()), [104, 105]);
    let mut generator = request.choice(0);
    std::thread::scope(|scope| {
        scope.spawn(|| assert_eq!(say(&request, &tokens).content(), "hi"));
        scope.spawn(move || assert_eq!(generator.advance(&favouring(9, LOGITS)).unwrap().next, Next::Token(9)));
    });
}

#[test]
fn draws_stay_the_same_until_they_are_accepted_and_give_the_same_reply() {
    for seed in 0..24 {
        let mut random = fastrand::Rng::with_seed(seed);
        let sampling = Sampling {
            seed: Some(seed),
            repetition_penalty: 1.3,
            frequency_penalty: 0.5,
            logit_bias: [(97, 2.0)].into(),
            ..Sampling::default()
        };
        let response_format = if random.bool() { ResponseFormat::JsonObject } else { ResponseFormat::Text };
        let (logprobs, echo) = (random.bool().then_some(2), random.bool());
        let request = request(Options { sampling, response_format, logprobs, echo, ..Options::default() });
        let (mut plain, mut split) = (request.choice(1), request.choice(1));
        let mut is_over = false;
        while !is_over {
            let rows = Vec::from_iter(
                (0..random.usize(1..4)).map(|_| Vec::from_iter((0..LOGITS).map(|_| random.f32() * 4.0))),
            );
            let mut run = || Vec::from_iter(split.draws().zip(&rows).map(|(draw, row)| draw.sample(row)));
            let (abandoned, drawn) = (run(), run());
            assert_eq!(abandoned, drawn);
            for (drawn, row) in drawn.into_iter().zip(&rows) {
                let output = split.accept(drawn).unwrap();
                assert_eq!(output, plain.advance(row).unwrap(), "seed {seed}");
                is_over = output.finish_reason().is_some();
            }
        }
    }
}

#[test]
fn ids_with_no_token_are_never_drawn_and_a_few_need_no_mask() {
    for (every, mask_words, gaps) in [(100, 0, 4), (2, 13, 0)] {
        let ids = (0..400).filter(|id| id % every > 0).map(|id| (format!("t{id}"), id.into()));
        let file =
            serde_json::json!({"decoder": {"type": "Fuse"}, "model": {"vocab": serde_json::Map::from_iter(ids)}});
        let vocabulary = Vocabulary::new(&file.to_string(), 410, &[]).unwrap();
        let mut generator = Request::completion(vocabulary.into(), vec![1], greedy()).unwrap().choice(0);
        let draw = generator.draws().next().unwrap();
        assert_eq!((draw.mask.len(), draw.gaps.len()), (mask_words, gaps));
        let logits =
            Vec::from_iter((0..410).map(|id| if id % 100 == 0 || id > 400 { 9.0 } else { f32::from(id == 201) }));
        assert_eq!(generator.advance(&logits).unwrap().next, Next::Token(201));
    }
}
