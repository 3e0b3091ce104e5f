//! One window of a recording's samples, which moves from its start to its end. No more than that is decoded at a time.

use std::ops::Range;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use millrace_audio::{Reader, Recording};
use millrace_engine::admitted::Admitted;
use millrace_engine::error::Result;
use millrace_engine::memory::Charge;

const WHAT: &str = "decoding the sound";

pub(super) struct Windows {
    reader: Reader,
    /// The window's, and one more unless it is the last.
    samples: Vec<f32>,
    start: usize,
    len: usize,
    owner: Weak<()>,
    _memory: Charge,
}

impl Windows {
    /// Its work on a lane stops once `owner` is dropped.
    pub async fn open(request: &Admitted, file: Bytes, owner: &Arc<()>) -> Result<Self> {
        let (rate, len) = request.speech().map(|speech| (speech.sample_rate, speech.window_samples))?;
        let recording = request.compute((0, WHAT), move || Ok(Recording::of(file)?)).await?;
        let (bytes, watched) = (recording.opening_bytes(), Arc::downgrade(owner));
        let open = move || Ok(recording.open(rate, &|| watched.strong_count() > 0)?);
        let (reader, mut memory) = (request.compute((bytes, WHAT), open).await?, request.memory());
        memory.grow(reader.memory_bytes() + (len + 1) * size_of::<f32>(), WHAT).await?;
        let (samples, owner) = (Vec::with_capacity(len + 1), Arc::downgrade(owner));
        let mut windows = Self { reader, samples, start: 0, len, owner, _memory: memory };
        request.compute((0, WHAT), move || windows.advance(0).map(|()| windows)).await
    }

    /// It is empty at the recording's end.
    pub fn current(&self) -> &[f32] {
        &self.samples[..self.samples.len().min(self.len)]
    }

    /// Where it is in the recording.
    pub fn range(&self) -> Range<usize> {
        self.start..self.start + self.current().len()
    }

    pub fn is_last(&self) -> bool {
        self.samples.len() <= self.len
    }

    /// Moves on by at most a window.
    pub fn advance(&mut self, samples: usize) -> Result<()> {
        self.start += self.samples.drain(..samples.min(self.current().len())).len();
        Ok(self.reader.fill(&mut self.samples, self.len + 1, &|| self.owner.strong_count() > 0)?)
    }
}
