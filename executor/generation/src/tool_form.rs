//! The ways in which models write tool calls.

use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ToolForm {
    /// `<tool_call>{"name": "f", "arguments": {}}</tool_call>`
    Tagged,
    /// `{"name": "f", "parameters": {}}`, perhaps after `<|python_tag|>`
    Llama,
    /// `[TOOL_CALLS][{"name": "f", "arguments": {}}]`
    MistralList,
    /// `[TOOL_CALLS]f[ARGS]{}`
    MistralNamed,
}

pub(crate) const CLOSE_TAG: &str = "</tool_call>";
pub(crate) const ARGS: &str = "[ARGS]";

/// The text around forced calls: `open`, then for each its head, its arguments and `tail`, then `close`.
pub(crate) struct Frame {
    pub open: &'static str,
    pub tail: &'static str,
    pub separator: &'static str,
    pub close: &'static str,
}

impl ToolForm {
    pub const ALL: [Self; 4] = [Self::Tagged, Self::Llama, Self::MistralList, Self::MistralNamed];

    /// The form in which a chat template writes earlier calls, or asks for new ones.
    pub fn of_template(source: &str) -> Option<Self> {
        let has = |text| source.contains(text);
        if has(Self::MistralList.opener()) {
            Some(if has(ARGS) { Self::MistralNamed } else { Self::MistralList })
        } else if has(Self::Tagged.opener()) {
            // Some models put XML between the same tags.
            (!has("<function=") && !has("<arg_key>")).then_some(Self::Tagged)
        } else {
            let writes_parameters = has(r#""parameters":"#) || has(r#"\"parameters\":"#);
            (writes_parameters && (has("ipython") || has(Self::Llama.opener()))).then_some(Self::Llama)
        }
    }

    pub fn opener(self) -> &'static str {
        self.markers()[0]
    }

    /// The text that a parser must see, even if the tokeniser has it as a special token.
    pub fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Tagged => &["<tool_call>", CLOSE_TAG],
            Self::Llama => &["<|python_tag|>"],
            Self::MistralList | Self::MistralNamed => &["[TOOL_CALLS]", "[CALL_ID]", ARGS],
        }
    }

    /// A forced call's text up to its arguments.
    pub fn head(self, name: &str) -> String {
        let (opener, quoted) = (self.opener(), Value::from(name));
        match self {
            Self::Tagged => format!("{opener}\n{{\"name\": {quoted}, \"arguments\": "),
            Self::Llama => format!("{{\"name\": {quoted}, \"parameters\": "),
            Self::MistralList => format!("{{\"name\": {quoted}, \"arguments\": "),
            Self::MistralNamed => format!("{opener}{name}{ARGS}"),
        }
    }

    pub fn frame(self) -> Frame {
        let (open, tail, separator, close) = match self {
            Self::Tagged => ("", "}\n</tool_call>", "\n", ""),
            Self::Llama => ("", "}", "; ", ""),
            Self::MistralList => ("[TOOL_CALLS][", "}", ", ", "]"),
            Self::MistralNamed => ("", "", "", ""),
        };
        Frame { open, tail, separator, close }
    }
}
