//! Reasoning, and the calls that a model chooses to make.

use millrace_generation::*;
use serde_json::{Value, json};

use crate::support::*;

fn tools() -> [Value; 2] {
    [tool("f", Value::Null), tool("g", Value::Null)]
}

/// A reply in short: `~reasoning~`, content, and `@0:name(arguments)`.
fn heard(chat: &Chat<'_>, text: &str, seed: u64) -> String {
    let request = Request::chat(vocabulary(), vec![1], greedy(), chat).unwrap();
    let reply = say(&request, &spell(text, &mut fastrand::Rng::with_seed(seed)));
    let has_call = reply.deltas.iter().any(|it| matches!(it, Delta::ToolCall { .. }));
    assert_eq!(reply.reason, if has_call { FinishReason::ToolCalls } else { FinishReason::Stop });
    let short = |delta| match delta {
        Delta::Content(text) => text,
        Delta::Reasoning(text) => format!("~{text}~"),
        Delta::ToolCall { index, name } => format!("@{index}:{name}"),
        Delta::ToolArguments { text, .. } => format!("({text})"),
    };
    reply.deltas.into_iter().map(short).collect()
}

#[test]
fn each_form_is_read() {
    let cases = [
        (TAGGED, "<tool_call>\n{'name': 'f', 'arguments': {'a': [1]}}\n</tool_call>\n", "@0:f({'a': [1]})"),
        (TAGGED, "So. \n<tool_call>{'arguments':{},'name':'g'}</tool_call> Done ", "So.@0:g({}) Done "),
        (TAGGED, "<tool_call>{'name':'f'}</tool_call>\n<tool_call>{'name':'g'}", "@0:f({})@1:g({})"),
        (TAGGED, r"<tool_call>{'name':'f','arguments':{'a':'\'}</tool_call>'}}", r"@0:f({'a':'\'}</tool_call>'})"),
        (
            TAGGED,
            "<tool_call>{'name':'f'</tool_call><tool_call>{'name':'g'}",
            "<tool_call>{'name':'f'</tool_call>@0:g({})",
        ),
        (TAGGED, "\n<think>\nA <b>\n\n</think>\n\n<tool_call>{'name':'f'}</tool_call>", "~A <b>~@0:f({})"),
        (TAGGED, "<think>\n\n</think>\n\nhello <think>", "hello <think>"),
        (TAGGED, "<think>hello </thi", "~hello </thi~"),
        (LLAMA, "{'name': 'f', 'parameters': {'a': 1}}", "@0:f({'a': 1})"),
        (LLAMA, "<|python_tag|>{'name':'f','parameters':{}}; {'name':'g','parameters':{}}", "@0:f({})@1:g({})"),
        (MISTRAL, "[TOOL_CALLS] [{'name':'f','arguments':{},'id':'x'}, {'name':'g'}]", "@0:f({})@1:g({})"),
        (MISTRAL_NAMED, "Hi[TOOL_CALLS]f[ARGS]{'a':1}[TOOL_CALLS]g[CALL_ID]x[ARGS]{}", "Hi@0:f({'a':1})@1:g({})"),
    ];
    for (template, text, want) in cases {
        for seed in 0..20 {
            assert_eq!(heard(&chat(template, &tools()), &text.replace('\'', "\""), seed), want.replace('\'', "\""));
        }
    }
}

#[test]
fn what_only_looks_like_a_call_is_content() {
    let cases = [
        (TAGGED, " a < b <tool_"),
        (TAGGED, "<tool_call>oops</tool_call>"),
        (TAGGED, "<tool_call>{'name': 'unknown'}</tool_call>"),
        (TAGGED, "<tool_call>{'name': 'f', 'arguments': 3}</tool_call>"),
        (TAGGED, "<tool_call>{'name': 'f', 'arguments': {'a': }}</tool_call>"),
        (TAGGED, "<tool_call>{'name': 'f'} </tool> and"),
        (TAGGED, "\n<tool_call>{'name': 'f', 'argum"),
        (LLAMA, "{'name': 'f'}"),
        (LLAMA, "Write {'name': 'f', 'parameters': {}}"),
        (LLAMA, "<|python_tag|>print(1)"),
        (MISTRAL, "[TOOL_CALLS][]"),
        (MISTRAL, "[TOOL_CALLS][{'name': 'f'}, 3]"),
        (MISTRAL_NAMED, "[TOOL_CALLS]h[ARGS]{}"),
    ];
    for (template, text) in cases.map(|(template, text)| (template, text.replace('\'', "\""))) {
        assert_eq!(heard(&chat(template, &tools()), &text, 0), text);
    }
}

#[test]
fn the_request_decides_what_is_read() {
    let (tools, two) = (tools(), r#"<tool_call>{"name":"f"}</tool_call><tool_call>{"name":"g"}</tool_call>"#);
    let plain = chat(TAGGED, &tools);
    assert_eq!(heard(&Chat { parallel_tool_calls: false, ..plain.clone() }, two, 0), "@0:f({})");
    assert!(heard(&Chat { tool_choice: ToolChoice::None, ..plain.clone() }, two, 0).contains(r#"{"name":"g"}"#));
    assert_eq!(heard(&Chat { rendered: "assistant\n<think>\n", ..plain }, "Hm.\n</think>\n\nYes", 0), "~Hm.~Yes");
}

#[test]
fn any_chunking_gives_the_same_reply_and_loses_nothing() {
    let (tools, mut random, mut calls) = (tools(), fastrand::Rng::with_seed(0), 0);
    let call = r#"{"name": "f", "parameters": {"a": "晴れ"}}"#;
    for _ in 0..1500 {
        let forms = [
            (TAGGED, ["<tool_call>", "</tool_call>"]),
            (LLAMA, ["<|python_tag|>", ";"]),
            (MISTRAL, ["[TOOL_CALLS]", "g[ARGS]"]),
        ];
        let (template, [open, other]) = *random.choice(&forms).unwrap();
        let parts =
            [open, open, other, call, call, "<think>", "</think>", "\n\n", " ", "hello", "{", "}}", "\"", "<", "["];
        let text: String = (0..random.usize(..8)).map(|_| *random.choice(&parts).unwrap()).collect();
        let chat = chat(template, &tools);
        let first = heard(&chat, &text, 0);
        assert!((1..4).all(|seed| heard(&chat, &text, seed) == first), "{text}");
        assert_eq!(first.matches("hello").count(), text.matches("hello").count(), "{text}");
        assert!(first == text || first.contains('@') || text.trim_start().starts_with("<think>"), "{text}");
        calls += first.matches('@').count();
    }
    assert!(calls > 100);
}

#[test]
fn a_long_run_of_white_space_is_not_searched_for_each_token() {
    let vocabulary = vocabulary();
    let spaces = (0..END).find(|&token| vocabulary.bytes(token) == b"    ").unwrap();
    let tokens = [vec![u32::from(b'a')], vec![spaces; 200_000], vec![u32::from(b'b')]].concat();
    let (options, chat) =
        (Options { max_tokens: usize::MAX, ..greedy() }, Chat { rendered: "<think>", ..chat("", &[]) });
    let reply = say(&Request::chat(vocabulary, vec![1], options, &chat).unwrap(), &tokens);
    assert!(reply.deltas == [Delta::Reasoning(format!("a{}b", " ".repeat(800_000)))]);
}

#[test]
fn slips_in_tools_are_named() {
    let ask = |chat: &Chat<'_>| Request::chat(vocabulary(), vec![1], greedy(), chat);
    let (tools, twice) = (tools(), [tool("f", Value::Null), tool("f", Value::Null)]);
    assert_refused(ask(&chat(TAGGED, &[json!({"type": "search"})])), "tools[0].type");
    assert_refused(ask(&chat(TAGGED, &twice)), "tools[1].function.name");
    assert_refused(ask(&chat(TAGGED, &[tool("f", json!({"type": "array"}))])), "tools[0].function.parameters");
    assert_refused(ask(&chat("<tool_call><function=", &tools)), "template");
    assert_refused(ask(&Chat { tool_choice: ToolChoice::Required, ..chat(TAGGED, &[]) }), "tool_choice");
    assert_refused(ask(&Chat { tool_choice: ToolChoice::Named("h".into()), ..chat(TAGGED, &tools) }), "tool_choice");
}
