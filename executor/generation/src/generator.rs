//! Turns one sequence's rows of logits into its reply.

use std::collections::HashSet;
use std::sync::Arc;

use llguidance::toktrie::SimpleVob;
use millrace_ir::{Error, Result};
use millrace_sampling::{Choice, Draw, Drawn, Fault, Logprobs};

use crate::delta::Delta;
use crate::drafter::{Drafter, Guess};
use crate::grammar::Grammar;
use crate::sampling::Sampler;
use crate::text::ReplyText;
use crate::vocabulary::Vocabulary;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    Stop,
    Length,
    ToolCalls,
}

impl FinishReason {
    /// OpenAI's word for it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
            Self::ToolCalls => "tool_calls",
        }
    }
}

/// What the batcher must be told after a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// Nothing: the row scored a token of the prompt.
    Prompt,
    /// Push this token.
    Token(u32),
    /// Remove the sequence.
    Finished(FinishReason),
}

/// What came of one row of logits.
#[derive(Clone, Debug, PartialEq)]
pub struct Output {
    pub next: Next,
    /// If they were asked for: those of the token that was sampled, even an end token, or of the prompt's next token.
    pub logprobs: Option<Logprobs>,
    /// Often one, but none while text is held back.
    pub deltas: Vec<Delta>,
}

impl Output {
    /// If the sequence ends here.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        if let Next::Finished(reason) = self.next { Some(reason) } else { None }
    }
}

/// What a request's choices share.
pub(crate) struct Rules {
    pub vocabulary: Arc<Vocabulary>,
    pub prompt: Vec<u32>,
    pub scores_prompt: bool,
    pub logprobs: Option<usize>,
    pub max_tokens: usize,
    pub stop_tokens: HashSet<u32>,
    /// OpenAI ends a call of a named tool with `stop`.
    pub names_tool: bool,
}

/// One choice of a [`Request`](crate::Request). It shares nothing that changes, so generators can run side by side.
pub struct Generator {
    rules: Arc<Rules>,
    sampler: Sampler,
    grammar: Option<Grammar>,
    /// What the grammar allows next, once that has been found.
    allowed: Option<Result<SimpleVob>>,
    text: ReplyText,
    drafter: Option<Box<Drafter>>,
    /// The prompt's next token to score.
    scored: usize,
    sampled: usize,
    is_over: bool,
}

impl Generator {
    pub(crate) fn new(rules: Arc<Rules>, sampler: Sampler, grammar: Option<Grammar>, text: ReplyText) -> Self {
        let scored = if rules.scores_prompt { 1 } else { rules.prompt.len() };
        Self { rules, sampler, grammar, allowed: None, text, drafter: None, scored, sampled: 0, is_over: false }
    }

    /// Makes a new generator keep what [`Self::draft`] needs: 4 bytes for each token.
    pub fn with_drafts(self) -> Self {
        Self { drafter: Some(Box::new(Drafter::new(&self.rules.prompt))), ..self }
    }

    /// Up to `most` guesses at its next tokens. They stop short of its last token, whose logits nobody wants.
    pub fn draft(&self, most: usize) -> Vec<Guess> {
        let most = most.min(self.rules.max_tokens.saturating_sub(self.sampled + 1));
        let guesses = self.drafter.iter().flat_map(|drafter| drafter.draft()).take(most);
        guesses.take_while(|guess| !self.rules.stop_tokens.contains(&guess.token)).collect()
    }

    /// Takes the sequence's next row of logits. An error ends this sequence, and says nothing about the others.
    pub fn advance(&mut self, logits: &[f32]) -> Result<Output> {
        let expected = self.rules.vocabulary.logits;
        if logits.len() != expected {
            self.is_over = true;
            return Err(Error::internal(format!("a row has {} logits, not {expected}", logits.len())));
        }
        if self.scored == self.rules.prompt.len() {
            self.prepare();
        }
        let drawn = self.draw(0).sample(logits);
        self.accept(drawn)
    }

    /// The draws of its next rows: any that score its prompt, and then one that samples. They stay the same until
    /// [`Self::accept`], so a step that is abandoned can ask again.
    pub fn draws(&mut self) -> impl Iterator<Item = Draw<'_>> {
        self.prepare();
        let this = &*self;
        (0..=this.rules.prompt.len() - this.scored).map(|ahead| this.draw(ahead))
    }

    /// Takes what came of its next draw. An error ends this sequence, and says nothing about the others.
    pub fn accept(&mut self, drawn: Drawn) -> Result<Output> {
        if self.is_over {
            return Err(Error::internal("a sequence was given logits after its end"));
        }
        let output = self.read(drawn.map_err(Fault::error));
        self.is_over = !matches!(output, Ok(Output { next: Next::Prompt | Next::Token(_), .. }));
        output
    }

    /// Finds the tokens that its grammar allows next, which is work for a compute thread.
    pub fn prepare(&mut self) {
        if !self.is_prepared() {
            self.allowed = self.grammar.as_mut().map(|grammar| grammar.allowed(&self.rules.vocabulary));
        }
    }

    /// Whether [`Self::draws`] has no such work to do.
    pub fn is_prepared(&self) -> bool {
        self.grammar.is_none() || self.allowed.is_some() || self.is_over
    }

    /// Whether [`Self::accept`] takes only microseconds, whatever the token.
    pub fn is_quick(&self) -> bool {
        self.grammar.is_none() && self.text.is_quick()
    }

    /// Whether a draw needs only the largest logit, and no probabilities.
    pub fn is_greedy(&self) -> bool {
        self.sampler.draw(self.rules.vocabulary.token_count()).temperature == 0.0 && !self.has_logprobs()
    }

    pub fn has_logprobs(&self) -> bool {
        self.rules.logprobs.is_some()
    }

    /// How many tokens have been sampled. An end token counts.
    pub fn completion_tokens(&self) -> usize {
        self.sampled
    }

    fn draw(&self, ahead: usize) -> Draw<'_> {
        let (rules, vocabulary) = (&*self.rules, &*self.rules.vocabulary);
        let (tokens, logprobs) = (vocabulary.token_count(), rules.logprobs);
        match (rules.prompt.get(self.scored + ahead), &self.allowed) {
            (Some(&token), _) => Draw { forced: Some(token), logprobs, ..Draw::greedy(tokens) },
            (None, Some(Ok(allowed))) => Draw { mask: allowed.as_slice(), logprobs, ..self.sampler.draw(tokens) },
            // If a grammar has failed, `read` says so and ignores the result.
            (None, _) => {
                Draw { mask: &vocabulary.present, gaps: &vocabulary.gaps, logprobs, ..self.sampler.draw(tokens) }
            }
        }
    }

    fn read(&mut self, drawn: Result<Choice>) -> Result<Output> {
        let (rules, vocabulary) = (&*self.rules, &*self.rules.vocabulary);
        let mut deltas = Vec::new();
        if self.scored < rules.prompt.len() {
            self.scored += 1;
            return Ok(Output { next: Next::Prompt, logprobs: drawn?.logprobs, deltas });
        }
        if rules.max_tokens == 0 {
            return Ok(Output { next: Next::Finished(FinishReason::Length), logprobs: None, deltas });
        }

        self.allowed.take().transpose()?;
        let Choice { token, logprobs } = drawn?;
        self.sampler.accept(token);
        self.drafter.iter_mut().for_each(|drafter| drafter.push(token));
        self.sampled += 1;

        let mut is_complete = rules.stop_tokens.contains(&token);
        if !is_complete {
            self.text.push(vocabulary, token, &mut deltas);
            is_complete = self.grammar.as_mut().map_or(Ok(false), |grammar| grammar.push(token))?;
        }
        if !is_complete && !self.text.has_ended && self.sampled < rules.max_tokens {
            return Ok(Output { next: Next::Token(token), logprobs, deltas });
        }
        self.text.finish(&mut deltas);
        let reason = match is_complete || self.text.has_ended {
            true if self.text.has_called() && !rules.names_tool => FinishReason::ToolCalls,
            true => FinishReason::Stop,
            false => FinishReason::Length,
        };
        Ok(Output { next: Next::Finished(reason), logprobs, deltas })
    }
}
