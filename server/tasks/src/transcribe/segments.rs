//! Parts a window's tokens at their timestamps, which also say where the next window starts.

use std::io;
use std::ops::Range;

use flate2::Compression;
use flate2::read::ZlibEncoder;
use millrace_checkpoints::Speech;
use millrace_engine::error::Result;
use millrace_engine::generator::Decoded;
use millrace_media::Tokenizer;

/// A stretch of a transcript. Its figures are those of its whole window.
pub struct Segment {
    /// The frame of features at which its window starts.
    pub seek: usize,
    /// In seconds.
    pub start: f64,
    pub end: f64,
    pub text: String,
    /// With its timestamps.
    pub tokens: Vec<u32>,
    pub temperature: f32,
    pub avg_logprob: f32,
    /// How many times smaller zlib makes the text. It is high where the model repeats itself.
    pub compression_ratio: f32,
    pub no_speech_prob: f32,
}

impl Segment {
    pub(super) fn size_bytes(&self) -> usize {
        size_of::<Self>() + self.text.len() + size_of_val(&*self.tokens)
    }
}

/// The segments that have text, and how many of the window's samples they account for.
pub(super) fn of(
    decoded: &Decoded,
    window: Range<usize>,
    temperature: f32,
    speech: &Speech,
    tokenizer: &Tokenizer,
) -> Result<(Vec<Segment>, usize)> {
    let text = |tokens: &[u32]| {
        tokenizer.join(tokens.iter().filter(|&&id| id < speech.end).map(|&id| tokenizer.spelling(id)).collect())
    };
    let samples =
        |token: u32| token.checked_sub(speech.first_timestamp()).map(|it| it as usize * speech.timestamp_samples);
    let seconds = |samples: usize| (window.start + samples) as f64 / f64::from(speech.sample_rate);
    let (parts, heard) = split(&decoded.tokens, samples, window.len());
    let avg_logprob = decoded.logprobs.iter().sum::<f32>() / decoded.logprobs.len() as f32;
    let compression_ratio = compression_ratio(text(&decoded.tokens)?.trim());
    let segment = |(tokens, times): (&[u32], Range<usize>)| {
        Ok(Segment {
            seek: window.start / speech.hop_samples,
            start: seconds(times.start),
            end: seconds(times.end),
            text: text(tokens)?,
            tokens: tokens.into(),
            temperature,
            avg_logprob,
            compression_ratio,
            no_speech_prob: decoded.no_speech_prob,
        })
    };
    let spoken = parts.into_iter().filter(|(tokens, _)| tokens.iter().any(|&id| id < speech.end));
    Ok((spoken.map(segment).collect::<Result<_>>()?, heard))
}

/// Some tokens, and their times.
type Part<'a> = (&'a [u32], Range<usize>);

/// Two timestamps in a row end one part and start the next. Unless a lone one ends the last part, the window's end may
/// have cut it off, so it is left to the next window. `time` gives a timestamp's place in the window of length `len`.
fn split(tokens: &[u32], time: impl Fn(u32) -> Option<usize>, len: usize) -> (Vec<Part<'_>>, usize) {
    let is_time = |token: &u32| time(*token).is_some();
    let mut parts = Vec::from_iter(tokens.chunk_by(|one, next| !(is_time(one) && is_time(next))));
    let mut heard = len;
    if let [.., whole, last] = parts[..]
        && !matches!(last, [.., before, end] if !is_time(before) && is_time(end))
    {
        parts.pop();
        // A window that made no progress would be repeated for ever.
        heard = whole.last().copied().and_then(&time).filter(|&end| end > 0).unwrap_or(len);
    }
    let timed = |part: &'_ [u32]| {
        let start = time(part[0]).unwrap_or(0);
        start..part[1..].iter().rev().find_map(|&token| time(token)).unwrap_or(len).max(start)
    };
    (parts.into_iter().map(|part| (part, timed(part))).collect(), heard)
}

fn compression_ratio(text: &str) -> f32 {
    let compressed = io::copy(&mut ZlibEncoder::new(text.as_bytes(), Compression::default()), &mut io::sink());
    text.len() as f32 / compressed.expect("it is all in memory") as f32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_is_split_at_pairs_of_timestamps() {
        // From 100, a token is a time in a window of 30. A part is given by its length, its start and its end.
        type Case = (&'static [u32], &'static [(usize, usize, usize)], usize);
        let cases: [Case; 9] = [
            (&[], &[], 30),
            (&[1, 2], &[(2, 0, 30)], 30),
            (&[101, 1, 2], &[(3, 1, 30)], 30),
            (&[101, 1, 105], &[(3, 1, 5)], 30),
            (&[100, 1, 105, 106, 2, 109], &[(3, 0, 5), (3, 6, 9)], 30),
            (&[100, 1, 105, 106], &[(3, 0, 5)], 5),
            (&[100, 1, 105, 105, 2, 109, 110, 3, 4], &[(3, 0, 5), (3, 5, 9)], 9),
            // Only a model that was told to give no timestamps can put them out of order.
            (&[1, 100, 100, 2], &[(2, 0, 0)], 30),
            (&[109, 1, 105], &[(3, 9, 9)], 30),
        ];
        for (tokens, want, heard) in cases {
            let (parts, got) = split(tokens, |token| (token as usize).checked_sub(100), 30);
            let parts = Vec::from_iter(parts.into_iter().map(|(part, times)| (part.len(), times.start, times.end)));
            assert_eq!((&parts[..], got), (want, heard), "{tokens:?}");
        }
    }
}
