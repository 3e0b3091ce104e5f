//! Schemas and forced calls, against models that babble.

use millrace_generation::*;
use millrace_ir::Result;
use serde_json::{Map, Value, json};

use crate::support::*;

fn trip() -> Value {
    json!({
        "type": "object",
        "properties": {
            "city": {"anyOf": [{"type": "string", "minLength": 2, "maxLength": 20}, {"type": "null"}], "title": "City"},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
            "mood": {"$ref": "#/$defs/Mood"},
        },
        "required": ["city", "days", "mood"],
        "additionalProperties": false,
        "$defs": {"Mood": {"enum": ["晴れ 🌞", "żółć 🫠"]}},
    })
}

fn assert_is_trip(text: &str) {
    let trip: Map<String, Value> = serde_json::from_str(text).unwrap_or_else(|_| panic!("{text}"));
    let has_city = trip["city"].as_str().map_or(trip["city"].is_null(), |it| (2..=20).contains(&it.chars().count()));
    let has_mood = trip["mood"] == "晴れ 🌞" || trip["mood"] == "żółć 🫠";
    assert!(trip.len() == 3 && has_city && has_mood && (1..=9).contains(&trip["days"].as_i64().unwrap()), "{text}");
}

fn babble(request: &Request, seed: u64) -> Reply {
    let mut random = fastrand::Rng::with_seed(seed);
    run(request.choice(0), || (0..LOGITS).map(|_| random.f32()).collect())
}

fn shaped(schema: Value) -> Options {
    Options { response_format: ResponseFormat::JsonSchema(schema), ..greedy() }
}

fn completion(options: Options) -> Result<Request> {
    Request::completion(vocabulary(), vec![1], options)
}

#[test]
fn a_schema_is_enforced_and_ends_the_reply() {
    let request = completion(Options { ignore_eos: true, ..shaped(trip()) }).unwrap();
    for seed in 0..40 {
        let reply = babble(&request, seed);
        assert_eq!(reply.reason, FinishReason::Stop);
        assert_is_trip(&reply.content());
    }
}

#[test]
fn a_model_that_loves_white_space_gets_eight_in_a_row() {
    let mut schema = trip();
    schema["x-guidance"] = json!({"whitespace_pattern": " +"});
    let tools = [tool("f", schema.clone())];
    for (template, rendered) in [(TAGGED, ""), (LLAMA, ""), (MISTRAL, "<think>"), (MISTRAL_NAMED, "")] {
        for tool_choice in [ToolChoice::None, ToolChoice::Named("f".into())] {
            let chat = Chat { rendered, tool_choice, ..chat(template, &tools) };
            let mut generator = Request::chat(vocabulary(), vec![1], shaped(schema.clone()), &chat).unwrap().choice(0);
            let mut logits = favouring(u32::from(b' '), LOGITS);
            (logits[usize::from(b'n')], logits[TOKENS - 1]) = (1.0, 60.0);
            let (mut spaces, mut most) = (0, 0);
            loop {
                match generator.advance(&logits).unwrap().next {
                    Next::Token(token) => spaces = if matches!(token, 9 | 10 | 13 | 32) { spaces + 1 } else { 0 },
                    next => break assert_eq!((next, most), (Next::Finished(FinishReason::Stop), 8), "{template}"),
                }
                most = most.max(spaces);
            }
        }
    }
}

#[test]
fn the_end_token_waits_until_the_reply_is_complete() {
    let number = completion(shaped(json!({"type": "integer", "minimum": 10}))).unwrap();
    assert_eq!(say(&number, &[]).content(), "10");
    assert_eq!(say(&number, &[49, 50, 51]).content(), "123");

    let object = Options { response_format: ResponseFormat::JsonObject, ..greedy() };
    let text = r#"{"a": [1, {"name": "晴れ"}]}"#;
    let tokens = spell(&format!("{text} and more"), &mut fastrand::Rng::with_seed(0));
    assert_eq!(say(&completion(object.clone()).unwrap(), &tokens).content(), text);
    assert_eq!(say(&completion(Options { max_tokens: 3, ..object }).unwrap(), &tokens).reason, FinishReason::Length);
}

#[test]
fn forced_calls_stream_in_every_form() {
    let tools = [tool("plan", trip()), tool("rest", Value::Null)];
    for template in [TAGGED, LLAMA, MISTRAL, MISTRAL_NAMED, "a form of its own"] {
        let cases = [
            (ToolChoice::Required, true, FinishReason::ToolCalls),
            (ToolChoice::Required, false, FinishReason::ToolCalls),
            (ToolChoice::Named("plan".into()), true, FinishReason::Stop),
        ];
        for (tool_choice, parallel_tool_calls, reason) in cases {
            let is_named = reason == FinishReason::Stop;
            let chat = Chat { tool_choice, parallel_tool_calls, ..chat(template, &tools) };
            let request = Request::chat(vocabulary(), vec![1], greedy(), &chat).unwrap();
            let mut most = 0;
            for reply in (0..12).map(|seed| babble(&request, seed)) {
                assert!(reply.reason == reason && reply.pieces > reply.deltas.len(), "{reply:?}");
                for (number, call) in reply.deltas.chunks(2).enumerate() {
                    let [Delta::ToolCall { index, name }, Delta::ToolArguments { index: same, text }] = call else {
                        panic!("{reply:?}")
                    };
                    assert_eq!((*index, *same), (number, number));
                    match name.as_str() {
                        "rest" if !is_named => assert_eq!(serde_json::from_str::<Value>(text).unwrap(), json!({})),
                        _ => assert_is_trip(text),
                    }
                    most = most.max(number + 1);
                }
            }
            assert!(most > 0 && (most > 1) == (parallel_tool_calls && !is_named), "{template}");
        }
    }
}

#[test]
fn reasoning_runs_free_before_the_grammar() {
    let chat = Chat { rendered: "<think>\n", ..chat("", &[]) };
    let request = Request::chat(vocabulary(), vec![1], shaped(json!({"type": "boolean"})), &chat).unwrap();
    for seed in 0..10 {
        let reply = say(&request, &spell("hello {\n</think>\n\ntrue, I say", &mut fastrand::Rng::with_seed(seed)));
        assert_eq!(reply.deltas, [Delta::Reasoning("hello {".into()), Delta::Content("true".into())]);
    }
}

#[test]
fn with_a_schema_the_model_may_still_choose_a_call() {
    let tools = [tool("f", Value::Null)];
    let request = Request::chat(vocabulary(), vec![1], shaped(json!({"const": 7})), &chat(TAGGED, &tools)).unwrap();
    assert_eq!(say(&request, &[55]).deltas, [Delta::Content("7".into())]);
    let call =
        spell("<tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call>", &mut fastrand::Rng::with_seed(0));
    assert_eq!(say(&request, &call).reason, FinishReason::ToolCalls);
}

fn properties(count: usize, each: Value) -> Value {
    json!({"type": "object", "properties": (0..count).map(|at| (format!("p{at}"), each.clone())).collect::<Map<_, _>>()})
}

fn chain(length: usize, link: impl Fn(Value) -> Value) -> Value {
    let links = (0..length).map(|at| (at.to_string(), link(json!({"$ref": format!("#/$defs/{}", at + 1)}))));
    let definitions: Map<_, _> = links.chain([(length.to_string(), json!({"type": "null"}))]).collect();
    json!({"$ref": "#/$defs/0", "$defs": definitions})
}

#[test]
fn a_bad_schema_is_refused_before_the_reply_starts() {
    let choice = json!({"anyOf": (0..30).map(|at| json!({"minLength": at})).collect::<Vec<_>>()});
    let cases = [
        (json!(3), "must be an object"),
        (json!({"type": "text"}), "text"),
        (json!({"type": "array", "uniqueItems": true, "x-guidance": {"lenient": true}}), "uniqueItems"),
        (json!({"type": "integer", "minimum": 5, "maximum": 1}), "minimum"),
        (json!({"type": "string", "pattern": "("}), "cannot be enforced"),
        (json!({"$ref": "#/$defs/missing"}), "missing"),
        (json!({"$ref": "#"}), "cannot be enforced"),
        (json!({"const": "a".repeat(300_000)}), "larger than"),
        (properties(501, json!({})), "properties"),
        ((0..110).fold(json!({}), |inner, _| json!({"items": inner})), "nested"),
        (chain(3000, |next| json!({"items": next})), "too complex"),
        (json!({"type": "integer", "multipleOf": 4_000_000_007u64}), "multipleOf"),
        (json!({"allOf": vec![choice; 8]}), "too complex"),
        (chain(40, |next| json!({"allOf": [next, next]})), "too complex"),
    ];
    for (schema, words) in cases {
        assert_refused(completion(shaped(schema.clone())), "response_format: ");
        assert_refused(completion(shaped(schema)), words);
    }
}

#[test]
fn a_large_schema_works_or_is_refused() {
    let tree = json!({"$ref": "#/$defs/T", "$defs": {"T": properties(2, json!({"$ref": "#/$defs/T"}))}});
    let cases = [
        (tree, true),
        (properties(200, json!({"anyOf": [{"type": "string"}, {"type": "null"}], "default": null})), true),
        (json!({"type": "string", "enum": (0..2000).map(|at| format!("v{at}")).collect::<Vec<_>>()}), true),
        (chain(40, |next| properties(2, next)), true),
        (chain(330, |next| json!({"items": next})), true),
        (chain(490, |next| next), false),
        (json!({"type": "array", "minItems": 1_000_000_000u64, "maxItems": 4_000_000_000u64}), false),
        (json!({"type": "array", "items": {"const": 1}, "minItems": 1_000_000_000u64}), false),
        (json!({"type": "string", "minLength": 1_000_000_000u64}), false),
        (json!({"type": "string", "pattern": "^a{1000000000}$"}), false),
        (json!({"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}), false),
        (json!({"type": "string", "pattern": "^(a|b)*a(a|b){200}$", "maxLength": 150}), false),
        (json!({"type": "string", "pattern": "(".repeat(5000) + &")".repeat(5000)}), false),
        (json!({"type": "number", "minimum": 1e-300, "maximum": 1e300}), false),
        (json!({"type": "number", "multipleOf": 0.01, "minimum": 1}), true),
    ];
    for (schema, must_work) in cases {
        let outcome = completion(shaped(schema)).and_then(|request| {
            let mut generator = request.choice(0);
            (0..3).try_for_each(|_| generator.advance(&favouring(u32::from(b' '), LOGITS)).map(drop))
        });
        if let Err(error) = outcome {
            assert!(!must_work && error.message.starts_with("response_format: "), "{error}");
        }
    }
}
