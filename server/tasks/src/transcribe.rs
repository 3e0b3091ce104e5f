//! A recording to its transcript, a window at a time, as Whisper's `generate` in `transformers` does it.

mod segments;
mod windows;

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use millrace_checkpoints::{Speech, language_name};
use millrace_engine::admitted::Admitted;
use millrace_engine::error::{Error, Result};
use millrace_engine::generator::{Decoded, Decoding, PromptShare};
use millrace_engine::keys::Caller;
use millrace_engine::memory::Charge;
use millrace_media::{Cut, Length, Side, Text};

pub use self::segments::Segment;
use self::windows::Windows;
use crate::Answered;
use crate::inputs::encode;

const MAX_TEMPERATURE: f32 = 2.0;
/// What it takes to make a window's text, and to compress that.
const SEGMENTING_BYTES: usize = 512 << 10;

#[derive(Default)]
pub struct Options {
    /// A code or an English name. By default it is the checkpoint's, or else it is detected.
    pub language: Option<String>,
    /// `transcribe` or `translate`. By default, the checkpoint's.
    pub task: Option<String>,
    /// Text that each window is taken to follow.
    pub prompt: Option<Arc<str>>,
    pub temperature: f32,
    pub seed: Option<u64>,
    /// A recording of several windows has them anyway, since they say where the next one starts.
    pub has_timestamps: bool,
}

pub struct Transcript {
    /// Its English name. Silence has none.
    pub language: Option<String>,
    pub seconds: f64,
    pub segments: Vec<Segment>,
}

impl Transcript {
    pub fn text(&self) -> String {
        self.segments.iter().map(|segment| segment.text.as_str()).collect()
    }
}

/// A transcript in the making. Dropping it ends its work.
pub struct Transcription {
    request: Admitted,
    speech: Arc<Speech>,
    /// What errors call the file.
    place: String,
    windows: Windows,
    _owner: Arc<()>,
    /// What comes before the start token.
    context: Vec<u32>,
    language: Option<u32>,
    task: Option<u32>,
    temperature: f32,
    seed: Option<u64>,
    has_timestamps: bool,
    segments: Vec<Segment>,
    memory: Charge,
    tokens: usize,
    began: Instant,
    _share: PromptShare,
}

impl Transcription {
    /// Checks the options and the whole file, and reads the first window.
    pub async fn start(request: Admitted, (place, file): (&str, &Bytes), options: &Options) -> Result<Self> {
        let (speech, &Options { temperature, seed, .. }) = (request.speech()?.clone(), options);
        if !(0.0..=MAX_TEMPERATURE).contains(&temperature) {
            let message = format!("it must be from 0 to {MAX_TEMPERATURE}, not {temperature}");
            return Err(Error::invalid(message).in_field("temperature"));
        }
        let language = language(&speech, options.language.as_deref()).map_err(|error| error.in_field("language"))?;
        let task = task(&speech, options.task.as_deref()).map_err(|error| error.in_field("task"))?;
        let share = request.recording_share().await?;
        let context = context(&request, options.prompt.as_deref()).await.map_err(|error| error.in_field("prompt"))?;
        let owner = Arc::new(());
        let windows = Windows::open(&request, file.clone(), &owner).await.map_err(|error| error.in_field(place))?;
        Ok(Self {
            has_timestamps: options.has_timestamps || speech.returns_timestamps || !windows.is_last(),
            memory: request.memory(),
            request,
            speech,
            place: place.into(),
            windows,
            _owner: owner,
            context,
            language,
            task,
            temperature,
            seed,
            segments: Vec::new(),
            tokens: 0,
            began: Instant::now(),
            _share: share,
        })
    }

    /// Goes on to the recording's end, however long that takes, unless `may_go_on` fails before a window.
    pub async fn finish(mut self, caller: &Caller, may_go_on: impl Fn() -> Result<()>) -> Result<Answered<Transcript>> {
        while !self.windows.current().is_empty() {
            may_go_on()?;
            let decoded = self.decode(caller).await?;
            let (assets, speech, temperature) = (self.request.assets.clone(), self.speech.clone(), self.temperature);
            let mut windows = self.windows;
            let work = move || {
                let (segments, heard) =
                    segments::of(&decoded, windows.range(), temperature, &speech, assets.tokenizer()?)?;
                Ok((segments, windows.advance(heard).map(|()| windows)))
            };
            let (segments, windows) = self.request.compute((SEGMENTING_BYTES, "the transcript"), work).await?;
            self.windows = windows.map_err(|error| error.in_field(&self.place))?;
            // The reply copies each.
            self.memory.grow(2 * segments.iter().map(Segment::size_bytes).sum::<usize>(), "the transcript").await?;
            self.segments.extend(segments);
        }
        let Self { request, speech, windows, segments, tokens, memory, .. } = self;
        let code = match speech.languages.as_slice() {
            [] => Some("en"),
            all => all.iter().find(|it| Some(it.1) == self.language).map(|it| it.0.as_str()),
        };
        let language = code.map(|code| language_name(code).unwrap_or(code).to_owned());
        let seconds = windows.range().end as f64 / f64::from(speech.sample_rate);
        let timing = request.count_as_run(self.began);
        Ok(Answered { value: Transcript { language, seconds, segments }, tokens, charge: memory, timing })
    }

    fn prompt(&self) -> Vec<u32> {
        let Speech { start, no_timestamps, .. } = *self.speech;
        let own = [Some(start), self.language, self.task, (!self.has_timestamps).then_some(no_timestamps)];
        self.context.iter().copied().chain(own.into_iter().flatten()).collect()
    }

    async fn decode(&mut self, caller: &Caller) -> Result<Decoded> {
        let (request, speech, samples) = (&self.request, &self.speech, self.windows.current());
        // Whisper invents words for digital silence.
        if samples.iter().all(|&sample| sample == 0.0) {
            return Ok(Decoded::default());
        }
        let window = request.window(samples).await?;
        let detects = self.language.is_none() && !speech.languages.is_empty();
        let count = self.prompt().len() + usize::from(detects);
        // Only the first window can be refused.
        match self.tokens {
            0 => request.take_tokens(count)?,
            _ => request.quota.count_tokens(count),
        }
        self.tokens += count;
        if detects {
            self.language = Some(request.detect_language(caller, &window).await?);
        }
        let decoding = Decoding { prompt: self.prompt(), temperature: self.temperature, seed: self.seed };
        request.decode(caller, &window, decoding).await.inspect(|it| request.quota.count_tokens(it.tokens.len()))
    }
}

fn language(speech: &Speech, named: Option<&str>) -> Result<Option<u32>> {
    let Some(named) = named else { return Ok(speech.language) };
    if speech.languages.is_empty() {
        let is_english = ["en", "english"].iter().any(|name| named.eq_ignore_ascii_case(name));
        return if is_english { Ok(None) } else { Err(Error::invalid("the model knows only English, en")) };
    }
    speech.find_language(named).map(Some).ok_or_else(|| {
        let codes = Vec::from_iter(speech.languages.iter().map(|it| it.0.as_str())).join(", ");
        Error::invalid(format!("the model knows no language '{named:.40}'; leave it out, or give one of {codes}"))
    })
}

fn task(speech: &Speech, named: Option<&str>) -> Result<Option<u32>> {
    match named {
        None => Ok(speech.task),
        Some("transcribe") => Ok(speech.transcribe),
        Some("translate") => speech.translate.map(Some).ok_or_else(|| Error::invalid("the model does not translate")),
        Some(_) => Err(Error::invalid("it must be transcribe or translate")),
    }
}

/// A prompt's last tokens, up to half of those that the decoder holds.
async fn context(request: &Admitted, prompt: Option<&str>) -> Result<Vec<u32>> {
    let Some(prompt) = prompt.map(str::trim).filter(|prompt| !prompt.is_empty()) else { return Ok(Vec::new()) };
    let (speech, assets, text) = (request.speech()?, request.assets.clone(), format!(" {prompt}"));
    let previous = speech.previous.ok_or_else(|| Error::invalid("the model takes none"))?;
    let (most, side) = ((speech.max_tokens / 2).saturating_sub(1), Some(Side::Left));
    let length = Length { most, cut: Cut::Longer, side, omits_special_tokens: true, ..Length::default() };
    let bytes = assets.tokenizer()?.working_bytes(&text, length);
    let work = move || encode(&assets, Text { first: &text, second: None }, length, "leave it out");
    let ids = request.compute((bytes, "tokenising"), work).await?.ids;
    if let Some(&special) = ids.iter().find(|&&id| id >= speech.end) {
        let spelling = request.assets.tokenizer()?.spelling(special);
        return Err(Error::invalid(format!("it must be plain text, and has the special token {spelling}")));
    }
    Ok([previous].into_iter().chain(ids).collect())
}
