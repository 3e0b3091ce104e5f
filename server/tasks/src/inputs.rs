//! A request's texts, from their tokenising to the model's outputs for each.

use std::future::ready;
use std::ops::Range;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use millrace_engine::admitted::{Admitted, Outcomes, RunInputs};
use millrace_engine::catalog::{Assets, ServedTask};
use millrace_engine::error::{Code, Error, Result};
use millrace_engine::memory::Charge;
use millrace_media::{Cut, Encoded, Fitted, Length, Side, Text};

pub const MAX_INPUTS: usize = 2048;
/// About as much text as is tokenised in one turn on a lane.
const TURN_BYTES: usize = 16 << 10;
/// This little is tokenised sooner than it is handed to a lane.
const INLINE_BYTES: usize = 256;

/// A text, or a pair of them. A query is shared by all its pairs.
#[derive(Clone)]
pub struct Input {
    pub first: Arc<str>,
    pub second: Option<Arc<str>>,
}

impl Input {
    pub fn of(text: impl Into<Arc<str>>) -> Self {
        Self { first: text.into(), second: None }
    }

    fn len(&self) -> usize {
        self.first.len() + self.second.as_ref().map_or(0, |second| second.len())
    }
}

/// What a request says of inputs that are too long.
#[derive(Clone, Copy, Default)]
pub struct Truncation {
    /// By default, the version's setting.
    pub is_wanted: Option<bool>,
    pub side: Option<Side>,
}

#[derive(Clone)]
pub struct Inputs {
    /// What the request calls them.
    field: &'static str,
    place: Option<fn(usize) -> String>,
    pub items: Arc<[Input]>,
    truncation: Truncation,
}

pub(crate) struct Tokenized {
    pub inputs: Vec<Encoded>,
    pub charge: Charge,
}

impl Inputs {
    pub fn new(field: &'static str, items: Vec<Input>, truncation: Truncation) -> Result<Self> {
        Self::check_count(field, items.len()).map(|()| Self { field, place: None, items: items.into(), truncation })
    }

    /// For inputs that the request does not have in one list.
    pub fn name_places(&mut self, place: fn(usize) -> String) {
        self.place = Some(place);
    }

    pub fn check_count(field: &str, count: usize) -> Result<()> {
        let refusal = || Error::invalid(format!("there are {count}, and a request takes from 1 to {MAX_INPUTS}"));
        if (1..=MAX_INPUTS).contains(&count) { Ok(()) } else { Err(refusal().in_field(field)) }
    }

    /// `cut` is what is done if truncation is wanted.
    pub(crate) fn length(&self, request: &Admitted, cut: Cut) -> Result<Length> {
        let is_cut = self.truncation.is_wanted.unwrap_or(request.version.settings.truncate);
        let (most, cut) = (task_of(&request.assets)?.max_tokens, if is_cut { cut } else { Cut::Nothing });
        Ok(Length { most, cut, side: self.truncation.side, ..Length::default() })
    }

    /// Puts `prompt` before each input. Nothing runs until all are known to fit.
    pub(crate) async fn tokenize(&self, request: &Admitted, prompt: &str, length: Length) -> Result<Tokenized> {
        let prompt: &Arc<str> = &prompt.into();
        // Each turn waits for its own room, since the others would not be polled meanwhile.
        let turn = |range: Range<usize>| async move {
            let inputs = self.turn(request, range, prompt, length).await?;
            let mut charge = request.memory();
            charge.grow(inputs.iter().map(Encoded::size_bytes).sum(), "the tokens").await?;
            Ok::<_, Error>((inputs, charge))
        };
        let mut turns = stream::iter(self.turns(prompt.len())).map(turn).buffered(request.lanes());
        let mut tokenized = Tokenized { inputs: Vec::with_capacity(self.items.len()), charge: request.memory() };
        while let Some((inputs, charge)) = turns.next().await.transpose()? {
            tokenized.charge.absorb(charge);
            tokenized.inputs.extend(inputs);
        }
        Ok(tokenized)
    }

    async fn turn(
        &self,
        request: &Admitted,
        range: Range<usize>,
        prompt: &Arc<str>,
        mut length: Length,
    ) -> Result<Vec<Encoded>> {
        let (items, tokenizer) = (&self.items[range.clone()], request.assets.tokenizer()?);
        loop {
            let (inputs, assets, shared, range) = (self.clone(), request.assets.clone(), prompt.clone(), range.clone());
            let work = move || range.map(|index| inputs.encode(index, &assets, &shared, length)).collect();
            if items.iter().map(|input| prompt.len() + input.len()).sum::<usize>() <= INLINE_BYTES {
                return work();
            }
            let working_bytes = |input: &Input| {
                let texts = [prompt, &input.first].into_iter().chain(&input.second);
                input.first.len() + texts.map(|text| tokenizer.working_bytes(text, length)).sum::<usize>()
            };
            let bytes = items.iter().map(working_bytes).max().unwrap_or(0);
            match (request.compute((bytes, "tokenising"), move || Ok(work())).await?, length.reading_further()) {
                (Err(Error { code: Code::TooLarge, .. }), Some(further)) => length = further,
                (outcome, _) => return outcome,
            }
        }
    }

    fn turns(&self, prompt_bytes: usize) -> Vec<Range<usize>> {
        let (mut turns, mut first, mut bytes) = (Vec::new(), 0, 0);
        for (index, input) in self.items.iter().enumerate() {
            // Even an empty text costs something.
            bytes += prompt_bytes + input.len() + 16;
            if bytes >= TURN_BYTES || index + 1 == self.items.len() {
                turns.push(first..index + 1);
                (first, bytes) = (index + 1, 0);
            }
        }
        turns
    }

    fn encode(&self, index: usize, assets: &Assets, prompt: &str, length: Length) -> Result<Encoded> {
        let Input { first, second } = &self.items[index];
        let prompted = (!prompt.is_empty()).then(|| format!("{prompt}{first}"));
        let text = Text { first: prompted.as_deref().unwrap_or(first), second: second.as_deref() };
        let remedy = match length.cut {
            Cut::Nothing => "shorten it, or send \"truncate\": true to have it cut",
            _ => "what is never cut is too long by itself",
        };
        let encoded = encode(assets, text, length, remedy);
        let encoded =
            encoded.and_then(|it| if it.ids.is_empty() { Err(Error::invalid("it has no tokens")) } else { Ok(it) });
        let place = || self.place.map_or_else(|| format!("{}[{index}]", self.field), |place| place(index));
        encoded.map_err(|error| error.in_field(place()))
    }
}

/// `remedy` says what to do about a text that is too long.
pub(crate) fn encode(assets: &Assets, text: Text<'_>, length: Length, remedy: &str) -> Result<Encoded> {
    match assets.tokenizer()?.encode(text, length)? {
        Fitted::Fits(encoded) => Ok(encoded),
        Fitted::TooLong { tokens, is_exact } => Err(too_long(tokens, is_exact, length.most, remedy)),
        Fitted::Unread { bytes } => Err(Code::TooLarge
            .error(format!("it has few tokens in its first {bytes} bytes, and no more of a text is read"))),
    }
}

/// LangChain knows this error by the code's name in its message.
pub(crate) fn too_long(tokens: usize, is_exact: bool, most: usize, remedy: &str) -> Error {
    let over = if is_exact { "" } else { "over " };
    let message = format!("it has {over}{tokens} tokens, and the limit is {most} (context_length_exceeded); {remedy}");
    Code::ContextLengthExceeded.error(message)
}

pub(crate) fn task_of(assets: &Assets) -> Result<&ServedTask> {
    assets.task.as_ref().map_err(Error::clone)
}

impl Tokenized {
    pub fn count(&self) -> usize {
        self.inputs.iter().map(|input| input.ids.len()).sum()
    }

    /// The first `unpooled` tokens of each input are left out of its embedding.
    pub async fn run(&self, request: &Admitted, unpooled: usize) -> Result<Outcomes> {
        let ServedTask { description, feeds, .. } = task_of(&request.assets)?;
        let feeds = feeds.as_ref().ok_or_else(|| Error::invalid(format!("{} only generates", request.version)))?;
        request.take_tokens(self.count())?;
        let pad = request.assets.tokenizer()?.pad();
        let tensors = |index: usize| feeds.tensors(&self.inputs[index], unpooled, pad);
        let inputs = |index| ready(Ok(RunInputs { tensors: tensors(index), charge: None }));
        request.run_all(self.inputs.len(), inputs, &description.outputs).await
    }
}
