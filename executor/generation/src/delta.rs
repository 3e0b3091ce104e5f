//! The pieces of a reply.

/// A piece of a reply. No piece of text is empty, and a whole reply is its pieces joined.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Delta {
    Content(String),
    Reasoning(String),
    /// The start of a tool call. Calls are numbered from 0.
    ToolCall {
        index: usize,
        name: String,
    },
    /// More of the JSON object that holds a call's arguments.
    ToolArguments {
        index: usize,
        text: String,
    },
}

impl Delta {
    /// Adds this to a list, as part of the last piece if it continues that. So a list can also gather a whole reply.
    pub fn append_to(self, deltas: &mut Vec<Self>) {
        match (deltas.last_mut(), self) {
            (_, Self::Content(text) | Self::Reasoning(text) | Self::ToolArguments { text, .. }) if text.is_empty() => {}
            (Some(Self::Content(last)), Self::Content(text))
            | (Some(Self::Reasoning(last)), Self::Reasoning(text))
            // A call's start always lies between its arguments and those of the call before.
            | (Some(Self::ToolArguments { text: last, .. }), Self::ToolArguments { text, .. }) => *last += &text,
            (_, delta) => deltas.push(delta),
        }
    }
}
