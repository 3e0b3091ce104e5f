//! Vocabularies, decoding and stop strings.

use std::sync::Arc;

use millrace_generation::*;
use millrace_ir::ErrorKind;
use serde_json::{Value, json};

use crate::support::*;

/// Id 9 has no token, and the last is beyond the model's logits.
fn sentence_pieces(decoder: Value, is_unigram: bool) -> Arc<Vocabulary> {
    let names = ["<s>", "▁Hello", "▁▁a", "<0x0A>", "<0xC3>", "<0xA9>", "<0x", "▁", "b"];
    let ids = match is_unigram {
        true => names.iter().map(|name| json!([name, -1.0])).collect(),
        false => Value::Object(names.map(String::from).into_iter().zip((0..).map(Value::from)).collect()),
    };
    let added = json!([
        {"id": 0, "content": "<s>", "special": true},
        {"id": 10, "content": "<plain>", "special": false},
        {"id": 4_000_000_000u32, "content": "<far>", "special": true},
    ]);
    let file = json!({"decoder": decoder, "model": {"vocab": ids}, "added_tokens": added});
    Vocabulary::new(&file.to_string(), 12, &[]).unwrap().into()
}

fn byte_fallback(strips: bool) -> Arc<Vocabulary> {
    let replace = json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "});
    let mut steps = vec![replace, json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    steps.extend(strips.then(|| json!({"type": "Strip", "content": " ", "start": 1, "stop": 0})));
    sentence_pieces(json!({"type": "Sequence", "decoders": steps}), false)
}

#[test]
fn sentence_pieces_decode_as_the_library_does() {
    let (llama, gemma) = (byte_fallback(true), byte_fallback(false));
    let metaspace = sentence_pieces(json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}), true);
    let cases: [(&Vocabulary, &[u32], &str); 9] = [
        (&llama, &[0, 1, 1], "Hello Hello"),
        (&llama, &[2, 3, 10, 6], " a\n<plain><0x"),
        (&llama, &[7, 1], " Hello"),
        (&llama, &[4, 0, 5, 8], "éb"),
        (&llama, &[4, 5, 4, 8], "\u{FFFD}\u{FFFD}\u{FFFD}b"),
        (&llama, &[8, 9, 11, 4], "b\u{FFFD}"),
        (&gemma, &[0, 1, 2], " Hello  a"),
        (&metaspace, &[0, 2, 1], "a Hello"),
        (&metaspace, &[8, 3], "b<0x0A>"),
    ];
    for (vocabulary, tokens, text) in cases {
        assert_eq!(vocabulary.decode(tokens, true), text);
    }
    assert_eq!(llama.decode(&[0, 1], false), "<s> Hello");
    assert_eq!((llama.token_count(), llama.bytes(4)), (11, &[0xC3][..]));
}

#[test]
fn only_a_reply_that_starts_a_text_loses_its_first_space() {
    let (vocabulary, options) = (byte_fallback(true), Options { max_tokens: 2, ..greedy() });
    let requests = [
        (Request::chat(vocabulary.clone(), vec![0, 8], options.clone(), &chat("", &[])), "Hello Hello"),
        (Request::completion(vocabulary.clone(), vec![0], options.clone()), "Hello Hello"),
        (Request::completion(vocabulary, vec![0, 8], options), " Hello Hello"),
    ];
    for (request, text) in requests {
        // The likeliest ids have no tokens.
        let logits = || vec![0.0, 5.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 9.0, 0.0, 9.0];
        assert_eq!(run(request.unwrap().choice(0), logits).content(), text);
    }
}

#[test]
fn a_tokeniser_that_cannot_be_read_is_named() {
    let cases = [
        ("{", ErrorKind::InvalidProgram),
        (r#"{"decoder": {"type": "WordPiece"}, "model": {"vocab": {"a": 0}}}"#, ErrorKind::Unsupported),
        (r#"{"decoder": {"type": "ByteLevel"}, "model": {"vocab": {"a": -1}}}"#, ErrorKind::InvalidProgram),
        (r#"{"decoder": {"type": "ByteLevel"}}"#, ErrorKind::InvalidProgram),
    ];
    for (file, kind) in cases {
        let error = Vocabulary::new(file, 10, &[]).err().unwrap();
        assert!(error.kind == kind && error.message.contains("tokenizer.json"), "{error:?}");
    }
}

#[test]
fn any_bytes_stream_as_their_lossy_text() {
    let request = Request::completion(vocabulary(), vec![1], greedy()).unwrap();
    let mut random = fastrand::Rng::with_seed(0);
    for _ in 0..2000 {
        let bytes: Vec<u8> =
            (0..8).map(|_| *random.choice(b"a\xF0\x9F\x8C\x9E\xC3\xA9\xE2\xED\xFF").unwrap()).collect();
        let tokens: Vec<u32> = bytes.iter().flat_map(|&byte| [byte.into(), END + 1]).collect();
        assert_eq!(say(&request, &tokens).content(), String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn text_ends_before_the_first_stop_string_wherever_tokens_end() {
    let mut random = fastrand::Rng::with_seed(0);
    for _ in 0..2000 {
        let parts = ["hello", " world", "l", "o", " w", "晴れ", "れ", "\n"];
        let mut words = |count| (0..count).map(|_| *random.choice(&parts).unwrap()).collect::<String>();
        let (text, stop) = (words(10), vec![words(2), words(3)]);
        let mut starts = (1..=text.len()).filter_map(|end| {
            stop.iter().filter(|it| text.as_bytes()[..end].ends_with(it.as_bytes())).map(|it| end - it.len()).min()
        });
        let start = starts.next();
        let tokens = spell(&text, &mut random);
        let options = Options { stop, max_tokens: tokens.len(), ..greedy() };
        let reply = say(&Request::completion(vocabulary(), vec![1], options).unwrap(), &tokens);
        assert_eq!(reply.content(), text[..start.unwrap_or(text.len())]);
        assert_eq!(reply.reason, if start.is_some() { FinishReason::Stop } else { FinishReason::Length });
    }
}
