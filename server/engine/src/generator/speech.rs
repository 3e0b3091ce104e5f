//! Transcribes one window of speech. The encoder runs once for a window, however often that is decoded.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Instant;

use millrace_checkpoints::Speech;
use millrace_generation::{FinishReason, Next, Output, Sampling, Source, SpeechRules, Transcriber};
use millrace_ir::{Tensor, step};
use parking_lot::Mutex;

use super::cache::Cache;
use super::prompt::Prompt;
use crate::admitted::Admitted;
use crate::error::{Code, Error, Result};
use crate::keys::Caller;
use crate::memory::Charge;
use crate::sharing::PromptShare;

/// What a sequence holds for each of its positions, beside its row of logits.
const POSITION_BYTES: usize = 32;
/// About what it takes to decode and resample a usual file.
const READER_BYTES: usize = 3 << 20;

/// The samples that an encoder takes at once. Dropping it frees the pages that were made of them.
pub struct Window {
    encoded: Arc<Encoded>,
    rules: Arc<SpeechRules>,
}

/// An encoder's input, which stays at hand in case its pages are lost.
pub(super) struct Encoded {
    pub source: Source,
    pub input: Tensor,
    /// Those that may have its pages.
    caches: Mutex<Vec<Weak<Cache>>>,
    _memory: Charge,
}

/// How to decode a window.
pub struct Decoding {
    /// All of it, with the start token. Timestamps are given unless it ends with the token that turns them off.
    pub prompt: Vec<u32>,
    /// 0 picks the likeliest token.
    pub temperature: f32,
    /// With none, one is drawn.
    pub seed: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Decoded {
    /// With any timestamps, and without the end token.
    pub tokens: Vec<u32>,
    /// Of each token, and then of any end token: among those that the rules allowed, and before the temperature.
    pub logprobs: Vec<f32>,
    /// False if it ran out of positions.
    pub has_ended: bool,
    pub no_speech_prob: f32,
}

impl Encoded {
    pub fn note_cache(&self, cache: &Arc<Cache>) {
        let (mut caches, cache) = (self.caches.lock(), Arc::downgrade(cache));
        if !caches.iter().any(|known| known.ptr_eq(&cache)) {
            caches.push(cache);
        }
    }
}

impl Drop for Encoded {
    fn drop(&mut self) {
        for cache in self.caches.get_mut().iter().filter_map(Weak::upgrade) {
            cache.change(|batcher| batcher.evict_source(self.source.id));
        }
    }
}

impl Admitted {
    pub fn speech(&self) -> Result<&Arc<Speech>> {
        let speech = self.assets.task.as_ref().map_err(Error::clone)?.speech.as_ref();
        speech.ok_or_else(|| Error::invalid(format!("{} does not transcribe", self.version)))
    }

    /// Waits until other recordings leave room for this one. Hold it to the recording's end, or a crowd of them could
    /// leave no room for the model and its pages.
    pub async fn recording_share(&self) -> Result<PromptShare> {
        // A window is held as it is read, and again as the encoder's input.
        let bytes = 2 * self.speech()?.window_samples * size_of::<f32>() + READER_BYTES;
        Ok(self.dispatcher.generators.share_for_recording(bytes).await)
    }

    /// Pads mono samples at the model's rate with silence. Those past a window's end are left out.
    pub async fn window(&self, samples: &[f32]) -> Result<Window> {
        static WINDOWS: AtomicU64 = AtomicU64::new(0);

        let speech = self.speech()?;
        let (len, positions) = (speech.window_samples, speech.window_samples / speech.timestamp_samples);
        let (needed, (room, flag)) = (step::first_position(positions) + speech.max_tokens, self.cache_tokens()?);
        if needed > room {
            let message =
                format!("a window of sound needs a cache of {needed} tokens, and {flag} leaves room for {room}");
            return Err(Code::TooLarge.error(message));
        }
        let mut memory = self.memory();
        memory.grow(len * size_of::<f32>(), "a window of sound").await?;
        let mut padded = Vec::with_capacity(len);
        padded.extend_from_slice(&samples[..samples.len().min(len)]);
        padded.resize(len, 0.0);
        let (source, input) = (Source { id: WINDOWS.fetch_add(1, Relaxed), positions }, Tensor::vector(padded));
        let rules = SpeechRules {
            logits: speech.logits,
            start: speech.start,
            end: speech.end,
            no_speech: speech.no_speech(),
            no_timestamps: speech.no_timestamps,
            suppressed: speech.suppressed.clone(),
            suppressed_first: speech.suppressed_first.clone(),
            max_initial_timestamp: speech.max_initial_timestamp,
        };
        Ok(Window {
            encoded: Arc::new(Encoded { source, input, caches: Mutex::default(), _memory: memory }),
            rules: rules.into(),
        })
    }

    /// The token of the likeliest of the model's languages.
    pub async fn detect_language(&self, caller: &Caller, window: &Window) -> Result<u32> {
        let languages = self.speech()?.languages.iter().map(|&(_, token)| token).collect();
        let decoded = self.transcribe(caller, window, Transcriber::detecting(window.rules.clone(), languages)?).await?;
        decoded.tokens.first().copied().ok_or_else(|| Error::invalid("the model's end token is among its languages"))
    }

    /// It leaves the request its place in the queue. `--request-timeout` bounds only the wait for each token.
    pub async fn decode(&self, caller: &Caller, window: &Window, decoding: Decoding) -> Result<Decoded> {
        let (Decoding { prompt, temperature, seed }, speech) = (decoding, self.speech()?);
        let (max_tokens, stated, plain) = (speech.max_reply(prompt.len()), &speech.generation, Sampling::default());
        if max_tokens == 0 {
            let (length, most) = (prompt.len(), speech.max_tokens);
            return Err(Error::invalid(format!("it has {length} tokens, and the model takes {most} with the reply"))
                .in_field("prompt"));
        }
        let sampling = Sampling {
            temperature,
            seed,
            top_k: stated.top_k.unwrap_or(plain.top_k),
            top_p: stated.top_p.unwrap_or(plain.top_p),
            min_p: stated.min_p.unwrap_or(plain.min_p),
            ..plain
        };
        self.transcribe(caller, window, Transcriber::new(window.rules.clone(), prompt, max_tokens, sampling)?).await
    }

    async fn transcribe(&self, caller: &Caller, window: &Window, transcriber: Transcriber) -> Result<Decoded> {
        let speech = self.speech()?;
        let bytes =
            speech.logits * size_of::<f32>() + (window.encoded.source.positions + speech.max_tokens) * POSITION_BYTES;
        let (share, mut memory) = (self.prompt_share(bytes).await, self.memory());
        memory.grow(bytes, "the transcript").await?;
        let prompts = vec![Prompt::Speech(transcriber, window.encoded.clone())];
        let mut stream = self.start(caller, prompts, 1, (memory, share), (Instant::now(), None)).await?;
        let mut decoded = Decoded::default();
        while let Some(event) = stream.next().await {
            decoded.add(event?.output);
        }
        Ok(decoded)
    }
}

impl Decoded {
    fn add(&mut self, output: Output) {
        self.has_ended = output.finish_reason() == Some(FinishReason::Stop);
        let Some(chosen) = output.logprobs else { return };
        if let [(_, no_speech)] = chosen.top[..] {
            self.no_speech_prob = no_speech.exp();
        }
        if output.next != Next::Prompt {
            self.tokens.extend((!self.has_ended).then_some(chosen.token));
            self.logprobs.push(chosen.logprob);
        }
    }
}
