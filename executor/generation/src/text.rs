//! The way from tokens to deltas: the decoder, the stop strings, then the parsers of reasoning and tool calls.

use crate::decoder::Decoder;
use crate::delta::Delta;
use crate::reasoning::ReasoningParser;
use crate::stop::StopStrings;
use crate::tools::ToolParser;
use crate::vocabulary::Vocabulary;

#[derive(Clone)]
pub(crate) struct ReplyText {
    decoder: Decoder,
    stops: StopStrings,
    reasoning: Option<ReasoningParser>,
    tools: Option<ToolParser>,
    /// Whether it has reached a stop string, or its last allowed call.
    pub has_ended: bool,
}

impl ReplyText {
    pub fn new(
        decoder: Decoder,
        stops: StopStrings,
        reasoning: Option<ReasoningParser>,
        tools: Option<ToolParser>,
    ) -> Self {
        Self { decoder, stops, reasoning, tools, has_ended: false }
    }

    /// Whether the work on a token is always slight. The end of a call may have all of it parsed.
    pub fn is_quick(&self) -> bool {
        self.tools.is_none() && self.stops.is_quick()
    }

    pub fn push(&mut self, vocabulary: &Vocabulary, token: u32, deltas: &mut Vec<Delta>) {
        let text = self.decoder.push(vocabulary, token);
        self.push_decoded(&text, deltas);
    }

    /// Lets out all that was held back.
    pub fn finish(&mut self, deltas: &mut Vec<Delta>) {
        if !self.has_ended {
            let text = self.decoder.finish();
            self.push_decoded(&text, deltas);
            let text = self.stops.finish();
            self.parse(text, deltas);
        }
        if let Some(reasoning) = &mut self.reasoning {
            let text = reasoning.finish(deltas);
            self.parse_answer(text, deltas);
        }
        if let Some(tools) = &mut self.tools {
            tools.finish(deltas);
        }
    }

    pub fn has_called(&self) -> bool {
        self.tools.as_ref().is_some_and(ToolParser::has_called)
    }

    fn push_decoded(&mut self, text: &str, deltas: &mut Vec<Delta>) {
        let (text, is_stopped) = self.stops.push(text);
        self.has_ended |= is_stopped;
        self.parse(text, deltas);
    }

    fn parse(&mut self, text: String, deltas: &mut Vec<Delta>) {
        let answer = match &mut self.reasoning {
            Some(reasoning) => reasoning.push(&text, deltas),
            None => text,
        };
        self.parse_answer(answer, deltas);
    }

    fn parse_answer(&mut self, text: String, deltas: &mut Vec<Delta>) {
        let Some(tools) = &mut self.tools else { return Delta::Content(text).append_to(deltas) };
        tools.push(&text, deltas);
        self.has_ended |= tools.is_full();
    }
}
