//! Chat templates.

use std::collections::BTreeMap;

use bytes::Bytes;
use millrace_ir::{ErrorKind, Result, heap};
use millrace_media::{ChatTemplate, Conversation};
use serde_json::{Value, json};

fn render_all(source: &str, messages: Value, tools: &[Value], kwargs: Value) -> Result<String> {
    let template = ChatTemplate::new(source, [("bos_token".into(), "<s>".into())].into())?;
    let messages = messages.as_array().unwrap();
    template.render(&Conversation { messages, tools, add_generation_prompt: true, kwargs: kwargs.as_object() })
}

fn render(source: &str) -> Result<String> {
    let data = json!({"data": {"z": "é<'&>\n🌞", "a": [1, 2.0, 1e-7, 1e16, true, null], "e": {}}});
    render_all(source, json!([{"role": "user", "content": " {{ 1 + 1 }} "}]), &[], data)
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T>, words: &str) {
    let error = outcome.expect_err(words);
    assert!(error.kind == ErrorKind::InvalidRequest && error.message.contains(words), "{words}: {error:?}");
}

#[test]
fn templates_render_as_in_python() {
    let cases = [
        ("{{ bos_token }}{{ eos_token }}{{ messages[0].content.strip() }}\n", "<s>{{ 1 + 1 }}"),
        ("  {% if true %}\r\na\r\n  {% endif %}\r\nb", "a\nb"),
        ("{{ add_generation_prompt }} {{ tools }} {{ [1, 'a', none] }}", "True None [1, 'a', None]"),
        ("a {%- generation -%} b {%- endgeneration %}\n{{ '{% generation %}' }}", "ab{% generation %}"),
        ("{{ data | tojson }}", r#"{"z": "é<'&>\n🌞", "a": [1, 2.0, 1e-07, 1e+16, true, null], "e": {}}"#),
        ("{{ data.z | tojson(ensure_ascii=true) }}", r#""\u00e9<'&>\n\ud83c\udf1e""#),
        ("{{ {'b': [1], 2: []} | tojson(indent=1) }}", "{\n \"b\": [\n  1\n ],\n \"2\": []\n}"),
        ("{{ {'b': 1, 'a': 2} | tojson(separators=(',', ':'), sort_keys=true) }}", r#"{"a":2,"b":1}"#),
        ("{{ none is iterable }} {{ 'a' is sequence }} {{ 1 in [1] }} {{ 2 is in [1] }}", "False True True False"),
        ("{% for a in [[1, 2], [3]][0] %}{{ a }}{% break %}{% endfor %}{{ {'a': [5]}['a'][0] }}", "15"),
        ("{% set n = namespace(a=[]) %}{% set n.a = n.a + [1] %}{% set a, b = n.a, {} %}{{ a }}{{ b }}", "[1]{}"),
        ("{% set a | trim(' x') %} x1 {% endset %}{% set b=[a]%}{{ b }}", "['1']"),
        ("{{ 1 - 2 * -3 - 1 }} {{ [2*2, 8 // 2 * 3] * 2 }} {{ range(*[2]) | list }}", "6 [4, 12, 4, 12] [0, 1]"),
        ("{% set a = '-' * (1 + 1) * 2 %}{% if 2 * a | length > 7 and a %}{{ a ~ 2 * 2 }}{% endif %}", "----4"),
        ("{% for (a, b) in ((1, 2),) if a in (1, 3) %}{% set (c, d) = (b, a) %}{{ c ~ d }}{% endfor %}", "21"),
        ("{% with (a, b) = (1, dict(c=2)) %}{{ a ~ b.c ~ [3] | zip([4]) | first | sum }}{% endwith %}", "127"),
        ("{{ '{}:{:>3}'.format('a', 1) }}", "a:  1"),
        ("{{ 'a=b=c'.partition('=')[2].removesuffix('c') }}", "b="),
        ("{{ strftime_now('%d %b %Y') | length }}", "11"),
    ];
    for (source, want) in cases {
        assert_eq!(render(source).as_deref(), Ok(want), "{source}");
    }
}

#[test]
fn messages_are_put_in_the_templates_form() {
    let call = json!({"id": "c", "function": {"name": "f", "arguments": r#"{"b":1,"a":2}"#}});
    let messages = json!([
        {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": null, "tool_calls": [call]},
        {"role": "assistant", "content": "c", "tool_calls": [], "refusal": null},
    ]);
    let cases = [
        ("{{ messages[0] }}", r"{'role': 'system', 'content': 'a\nb'}"),
        ("{{ messages[0].role == 'developer' }}", "True"),
        ("{{ messages[1].tool_calls[0].function.arguments | tojson }}", r#"{"b": 1, "a": 2}"#),
        ("{{ messages[1] | list }}{{ messages[2] | list }}", "['role', 'tool_calls']['role', 'content']"),
        ("{{ '<' + messages[1].content + '>' }}", "<>"),
    ];
    for (source, want) in cases {
        assert_eq!(render_all(source, messages.clone(), &[], Value::Null).as_deref(), Ok(want));
    }
}

#[test]
fn slips_are_named() {
    let call =
        |arguments| json!([{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]);
    let cases = [
        (json!([]), "messages: "),
        (json!(["hello"]), "messages[0]: "),
        (json!([{"content": "a"}]), "messages[0].role"),
        (json!([{"role": "user"}]), "messages[0].content"),
        (json!([{"role": "user", "content": [{"type": "image_url"}]}]), "image_url"),
        (json!([{"role": "assistant", "tool_calls": [3]}]), "tool_calls[0].function.name"),
        (call("{"), "tool_calls[0].function.arguments"),
        (call("[]"), "tool_calls[0].function.arguments"),
    ];
    for (messages, words) in cases {
        assert_refused(render_all("", messages, &[], Value::Null), words);
    }
    let (hello, tools) = (json!([{"role": "user", "content": "Use f"}]), [json!({"function": {"name": "f"}})]);
    assert_refused(render_all("", hello.clone(), &[], json!({"messages": []})), "chat_template_kwargs");
    assert_refused(render_all("{# tools #}{{ messages }}", hello.clone(), &tools, Value::Null), "template would drop");
    assert_eq!(render_all("{{ tools[0].function.name }}", hello, &tools, Value::Null).unwrap(), "f");
    assert_refused(render("\n{{ raise_exception('Roles must alternate') }}"), "template, line 2: Roles must alternate");
    for source in ["{% if %}", "{{ 'a }}", "{{ [1 }}", "{% set a = %}", "{{ [].append(1) }}", "{% include 'a' %}"] {
        assert_refused(render(source), "template, line 1");
    }
}

#[test]
fn a_template_cannot_take_much_work_or_memory() {
    let again = |start: &str, step: &str, end: &str| {
        format!(
            "{{% set n = namespace(a={start}) %}}{{% for _ in range(99999) %}}{{% set n.a = {step} %}}{{% endfor %}}{end}"
        )
    };
    let doubling = |step: &str| {
        format!("{{% macro f(a, n) %}}{{{{ f({step}, n - 1) if n else a ~ '' }}}}{{% endmacro %}}{{{{ f([1], 27) }}}}")
    };
    let cases = [
        "{% for a in range(99999) %}{% for b in range(99999) %}{{ '' }}{% endfor %}{% endfor %}".into(),
        "{{ 'a' * 10**10 }}".into(),
        "{{ 'a' * 99999999 }}".into(),
        "{{ 'a' * 9999999 }}".into(),
        "{{ [0] * 99999999 }}".into(),
        "{{ range(10**10) | list }}".into(),
        "{{ 'a' | indent(10**10, true) }}".into(),
        "{{ '%9999999999s' | format('a') }}".into(),
        "{{ '{:9999999999}'.format('a') }}".into(),
        "{{ [1] | batch(10**10, 0) | list }}".into(),
        "{{ ('a' * 99999).replace('a', 'a' * 99999) }}".into(),
        "{{ (['a' * 99999] * 99999) | tojson }}".into(),
        "{{ (['a' * 99999] * 99999) | join }}".into(),
        "{{ (['a' * 99999] * 99999) | string }}".into(),
        "{{ (['a' * 99999] * 99999) ~ '' }}".into(),
        "{{ ['a' * 99999] * 99999 }}".into(),
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".into(),
        doubling("[a, a]"),
        doubling("(a, a)"),
        doubling("dict(b=a, c=a)"),
        doubling("namespace(b=a, c=a)"),
        doubling("a | zip(a) | list"),
        doubling("a | batch(2, a[0]) | list"),
        doubling("(dict)(b=a, c=a)"),
        doubling("[[1]] | map('batch', 2, a) | map('batch', 2, a) | list"),
        doubling("a + a"),
        doubling("[1, 1] | map(attribute='q', default=a) | list"),
        "{% set s = 'a' * 1000000 %}{{ range(100000) | map('string') | map('replace', '0', s) | length }}".into(),
        "{% set l = ['é' * 500000] * 10 %}{% for i in range(10000) %}{% set n = l | map('length') %}{% endfor %}"
            .into(),
        "{{ 'a' | map(*(['map'] * 20000)) }}".into(),
        "{% set __checked = dict %}".into(),
        "{% set a = namespace(b=namespace()) %}{% set a.b.c = a.b %}{{ a ~ '' }}".into(),
        "{% set n = namespace() %}{% set x, n.a = 1, n %}{{ n ~ '' }}".into(),
        "{% set a = namespace() %}{% set a.b = namespace() %}".into(),
        "{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}".into(),
        "{% include 'default' %}".into(),
        "{% set n = namespace() %}{% set n.a = [n] %}{{ n ~ '' }}".into(),
        again("'a'", "n.a + n.a", ""),
        again("'a'", "n.a ~ n.a", ""),
        again("[1]", "n.a + n.a", ""),
        again("[1]", "n.a + [n.a]", ""),
        again("[]", "n.a + ['a' * 9999]", "{{ n.a | length }}"),
        "{% set n = namespace(a=[]) %}{% set n.a = n.a + [n] %}".into(),
        "{% set n = namespace() %}{% set a = [n] %}{% set n.a = a + [1] %}".into(),
        "{% set __appended = dict %}".into(),
        again("1", "[n.a]", ""),
        again("1", "(n.a, n.a)", "{{ n.a | string }}"),
        format!("{{{{ a{} }}}}", " + a".repeat(100_000)),
        format!("{{{{ {}1{} }}}}", "(".repeat(250), ")".repeat(250)),
        format!("{{% if a %}}{}{{% endif %}}", "{% elif a %}".repeat(50_000)),
        "{% for a in b %}".repeat(50_000),
    ];
    for source in cases {
        let (outcome, peak) = heap::measure_peak(|| render(&source).map(|text| text.len()));
        assert_refused(outcome, "template");
        assert!(peak < 100 << 20, "{source:.100}: {peak}");
    }
}

#[test]
fn checking_a_sum_changes_no_meaning() {
    for (source, expected) in [
        ("{{ range(*[1] + [4]) | join }}", "123"),
        ("{{ 1 + (2 + 3 is not in [3]) }}", "3"),
        ("{% if false %}{% include 'a' + 'b' %}{% endif %}{{ 'abc'[0 + 1:] + 'd' | upper }}", "bcD"),
        ("{{ [[1]] | map('tojson', indent=1) | join }}", "[\n 1\n]"),
    ] {
        assert_eq!(render(source).unwrap(), expected, "{source}");
    }
}

#[test]
fn a_long_conversation_is_within_the_bounds() {
    let messages: Value = (0..3000).map(|_| json!({"role": "user", "content": "word ".repeat(200)})).collect();
    let source =
        "{% set all = messages[0:] %}{% for m in all %}{{ '<' + m.role + '>' + m.content | trim }}{% endfor %}";
    assert_eq!(render_all(source, messages, &[], Value::Null).unwrap().len(), 3000 * 1005);
    assert_eq!(render(&format!("{{{{ data.a[0]{} }}}}", " + 1".repeat(295))).unwrap(), "296");
}

#[test]
fn a_list_may_be_built_from_each_message_of_a_long_conversation() {
    let messages: Value = (0..5000).map(|at| json!({"role": "user", "content": format!("{at:200}")})).collect();
    let source = "{% set n = namespace(all=[]) %}{% for m in messages %}{% set n.all = n.all + [m] %}{% endfor %}\
                  {% for m in n.all %}{{ m.content | trim }},{% endfor %}";
    let want: String = (0..5000).map(|at| format!("{at},")).collect();
    assert_eq!(render_all(source, messages, &[], Value::Null).unwrap(), want);
}

#[test]
fn a_list_that_was_added_to_is_like_any_other() {
    let after = |rest| render(&format!("{{% set n = namespace(a=[1]) %}}{{% set n.a = n.a+['b', [2][0]] %}}{rest}"));
    for (rest, want) in [
        ("{{ n.a }} {{ n.a | tojson }} {{ n.a == [1, 'b', 2] }}", r#"[1, 'b', 2] [1, "b", 2] True"#),
        ("{{ n.a[-1] }}{{ n.a[3] }} {{ n.a[1:] | join }} {{ 'b' in n.a }} {{ n.a.count(2) }}", "2 b2 True 1"),
        ("{% set n.b = n.a + [3] %}{% set n.c = n.a + [4] %}{{ (n.a + n.b + n.c) | join }}", "1b21b231b24"),
        ("{% set n.a = n.a + [3] + [4] %}{% set n.a = n.a + [[5], [6]][1] %}{{ n.a | join }}", "1b2346"),
    ] {
        assert_eq!(after(rest).as_deref(), Ok(want), "{rest}");
    }
    assert_refused(after("{% set n.a = bos_token + [1] %}"), "only to a list, not to string");
}

#[test]
fn the_template_and_its_tokens_come_from_the_files() {
    let rendered = |files: &[(&str, &str)], overriding, tools: &[Value]| -> Result<Option<String>> {
        let files: BTreeMap<_, _> = files.iter().map(|it| (it.0.to_owned(), Bytes::from(it.1.to_owned()))).collect();
        let messages = &[json!({"role": "user", "content": "a"})];
        let conversation = Conversation { messages, tools, ..Conversation::default() };
        ChatTemplate::from_files(&files, overriding)?.map(|it| it.render(&conversation)).transpose()
    };
    let config = ("tokenizer_config.json", r#"{"chat_template": "c{{ eos_token }}", "eos_token": {"content": "E"}}"#);
    let list =
        r#"{"chat_template": [{"name": "default", "template": "d"}, {"name": "tool_use", "template": "{{ tools }}"}]}"#;
    let (list, file) = (("tokenizer_config.json", list), ("chat_template.jinja", "\u{FEFF}j{{ eos_token }}"));
    let more = ("additional_chat_templates/tool_use.jinja", "m{{ tools }}");
    let cases: [(&[_], _, &[Value], _); 9] = [
        (&[], None, &[], None),
        (&[config], None, &[], Some("cE")),
        (&[config, ("special_tokens_map.json", r#"{"eos_token": "M"}"#)], None, &[], Some("cM")),
        (&[config, file, more], None, &[], Some("jE")),
        (&[config, file, more], None, &[json!(1)], Some("m[1]")),
        (&[config, file], Some("o{{ eos_token }}"), &[], Some("oE")),
        (&[list], None, &[], Some("d")),
        (&[list], None, &[json!(1)], Some("[1]")),
        (&[("chat_template.json", r#"{"chat_template": "p"}"#)], None, &[], Some("p")),
    ];
    for (files, overriding, tools, want) in cases {
        assert_eq!(rendered(files, overriding, tools).unwrap().as_deref(), want);
    }
    for (file, words) in [
        (("tokenizer_config.json", "{"), "tokenizer_config.json is damaged"),
        (("chat_template.jinja", "version https://git-lfs.github.com/spec/v1"), "chat_template.jinja is a Git LFS"),
    ] {
        let error = rendered(&[file], None, &[]).unwrap_err();
        assert!(error.message.contains(words), "{error}");
    }
}
