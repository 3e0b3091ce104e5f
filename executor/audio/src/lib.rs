//! Sound files to mono samples at a model's rate.
//!
//! A file is read in three steps, and each says how much memory the next takes. [`Recording::of`] checks its framing,
//! [`Recording::open`] goes through its packets without decoding them, and [`Reader::fill`] decodes a part at a time.
//! The last two ask `is_wanted` between packets, and fail as cancelled once it says no.

#![forbid(unsafe_code)]

mod codec;
mod fault;
mod layout;
mod opus;
mod packets;
mod resample;

use std::vec;

use bytes::Bytes;
use millrace_ir::{Result, heap};

use self::codec::Codec;
use self::fault::{check_length, check_wanted, damaged, guarded, refused};
use self::layout::Part;
use self::packets::Packets;
use self::resample::Resampler;

pub const MAX_HOURS: u32 = 4;

/// A file whose format is known, and whose framing is whole.
pub struct Recording {
    parts: Vec<Part>,
}

impl Recording {
    /// Tells the format by the content.
    pub fn of(file: Bytes) -> Result<Self> {
        guarded(|| layout::parts(file)).map(|parts| Self { parts })
    }

    /// About the most heap that [`Self::open`] takes.
    pub fn opening_bytes(&self) -> usize {
        self.parts.iter().map(Part::opening_bytes).max().unwrap_or(0)
    }

    /// Refuses a recording that is too long or lacks packets, before any is decoded.
    pub fn open(self, rate: u32, is_wanted: &dyn Fn() -> bool) -> Result<Reader> {
        let (mut seconds, mut memory_bytes) = (0.0, 0);
        for part in &self.parts {
            let (surveyed, held) = heap::measure(|| {
                guarded(|| {
                    let mut packets = Packets::of(part)?;
                    let largest = packets.survey(&mut seconds, is_wanted)?;
                    Ok((packets, largest))
                })
            });
            let (packets, largest) = surveyed?;
            let codec = Codec::needs(&packets.parameters, largest)?;
            let resampler_bytes = Resampler::memory_bytes(codec.rate, rate, codec.packet_samples)?;
            memory_bytes = memory_bytes.max(held + largest + codec.bytes + resampler_bytes);
        }
        Ok(Reader {
            parts: self.parts.into_iter(),
            current: None,
            resampler: Resampler::to(rate),
            memory_bytes,
            mono: Vec::new(),
            seconds: 0.0,
            has_samples: false,
        })
    }
}

/// Gives the mean of a recording's channels.
pub struct Reader {
    parts: vec::IntoIter<Part>,
    current: Option<Current>,
    resampler: Resampler,
    memory_bytes: usize,
    /// One packet's samples.
    mono: Vec<f32>,
    /// How much has been decoded, and whether any of it was kept.
    seconds: f64,
    has_samples: bool,
}

struct Current {
    packets: Packets,
    codec: Codec,
    /// How many samples at the start are still to be dropped, and how many may follow them.
    skipped: usize,
    left: usize,
}

impl Reader {
    /// About the most heap that it holds, beside the file and the samples that it has given.
    pub fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    /// Adds to `samples` until there are `len`, or fewer if the recording ends.
    pub fn fill(&mut self, samples: &mut Vec<f32>, len: usize, is_wanted: &dyn Fn() -> bool) -> Result<()> {
        guarded(|| {
            loop {
                self.resampler.take(samples, len);
                if samples.len() >= len {
                    return Ok(());
                }
                check_wanted(is_wanted)?;
                if !self.decode_packet()? {
                    self.resampler.flush()?;
                    self.resampler.take(samples, len);
                    return if self.has_samples { Ok(()) } else { Err(refused("the sound has no samples")) };
                }
            }
        })
    }

    /// False at the end.
    fn decode_packet(&mut self) -> Result<bool> {
        let Some(Current { packets, codec, skipped, left }) = &mut self.current else {
            self.current = self.parts.next().map(|part| Current::of(&part)).transpose()?;
            return Ok(self.current.is_some());
        };
        let Some(packet) = packets.next()?.filter(|_| *left > 0) else {
            self.current = None;
            return Ok(true);
        };
        let at = |error: millrace_ir::Error| refused(format!("at {:.1} s, {error}", self.seconds));
        codec.decode(&packet, &mut self.mono).map_err(at)?;
        // Far louder samples would overflow a spectrum.
        if !self.mono.iter().all(|sample| sample.abs() < 1e10) {
            return Err(at(damaged("a sample is NaN, infinite or vast")));
        }
        let start = self.mono.len().min(*skipped);
        let kept = &self.mono[start..][..(self.mono.len() - start).min(*left)];
        (*skipped, *left) = (*skipped - start, *left - kept.len());
        // The packets may hold more than their container said, and what is dropped takes as long to decode.
        let trimmed = packet.trim_start.get() as f64 + packet.trim_end.get() as f64;
        self.seconds += (self.mono.len() as f64 + trimmed) / f64::from(codec.rate);
        check_length(self.seconds)?;
        self.has_samples |= !kept.is_empty();
        self.resampler.add(kept, codec.rate)?;
        Ok(true)
    }
}

impl Current {
    fn of(part: &Part) -> Result<Self> {
        let packets = Packets::of(part)?;
        let codec = Codec::new(&packets.parameters)?;
        let samples = |seconds: f64| (seconds * f64::from(codec.rate)).round() as usize;
        let edit = packets.edit(part)?;
        let skipped = edit.map_or(codec.delay, |edit| samples(edit.start));
        let left = edit.and_then(|edit| edit.length).map_or(usize::MAX, samples);
        Ok(Self { packets, codec, skipped, left })
    }
}
