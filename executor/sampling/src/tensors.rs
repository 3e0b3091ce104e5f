//! Draws and their results as 32-bit words, which is how a device takes and gives them. A float is its bits.
//!
//! | a draw's words | hold |
//! |---|---|
//! | 0 | `tokens` |
//! | 1, 2 | `forced` and `logprobs`, each plus one, or 0 for none |
//! | 3 to 7 | `repetition_penalty`, `temperature`, `top_k`, `top_p` and `min_p` |
//! | 8, 9 | `fraction`, low word first |
//! | 10 to 19 | where `bias`, `repeated`, `penalties`, `mask` and `gaps` start among the step's lists, each followed by its count of words |
//!
//! [`Shifts`] are their tokens and then their amounts. A result is 0 or its [`Fault`], the token, its log-probability,
//! how many likeliest tokens follow, and each of those with its own. Words that say nothing are 0.

use std::ops::Range;

use bytemuck::cast_slice;
use millrace_ir::{Tensor, step};

use crate::{Choice, Draw, Drawn, Fault, Logprobs, Shifts};

pub const DRAW_WORDS: usize = 20;
/// Those of a result that come before its likeliest tokens.
pub const DRAWN_WORDS: usize = 4;

const LISTS: usize = 5;

/// The draws of one step's rows, in order.
#[derive(Default)]
pub struct Draws {
    rows: Vec<u32>,
    lists: Vec<u32>,
    /// The latest list of each kind. A request's choices are neighbours, and all rows have the same gaps.
    latest: [Range<usize>; LISTS],
    top: usize,
}

impl Draws {
    pub fn push(&mut self, draw: &Draw<'_>) {
        let word = |count: usize| u32::try_from(count).unwrap_or(u32::MAX);
        let (forced, logprobs) = (draw.forced, draw.logprobs.map(word));
        let [forced, logprobs] = [forced, logprobs].map(|it| it.map_or(0, |it| it.saturating_add(1)));
        let fraction = draw.fraction.to_bits();
        self.rows.extend([word(draw.tokens), forced, logprobs, draw.repetition_penalty.to_bits()]);
        self.rows.extend([draw.temperature.to_bits(), word(draw.top_k), draw.top_p.to_bits(), draw.min_p.to_bits()]);
        self.rows.extend([fraction as u32, (fraction >> 32) as u32]);
        let lists: [[&[u32]; 2]; LISTS] = [
            [draw.bias.tokens, cast_slice(draw.bias.amounts)],
            [draw.repeated, &[]],
            [draw.penalties.tokens, cast_slice(draw.penalties.amounts)],
            [draw.mask, &[]],
            [draw.gaps.as_flattened(), &[]],
        ];
        for ([first, second], latest) in lists.into_iter().zip(&mut self.latest) {
            let len = first.len() + second.len();
            if len > 0 && self.lists[latest.clone()].split_at_checked(first.len()) != Some((first, second)) {
                *latest = self.lists.len()..self.lists.len() + len;
                self.lists.extend(first);
                self.lists.extend(second);
            }
            self.rows.extend([word(latest.start), word(len)]);
        }
        self.top = self.top.max(draw.logprobs.unwrap_or(0));
    }

    /// The inputs that a step plan which samples has beyond another's.
    pub fn into_inputs(mut self) -> [(String, Tensor); 3] {
        // Lists grow with each token, and shapes that repeat are bound once. So there are eight sizes to a doubling.
        let len = self.lists.len();
        self.lists.resize(len.next_multiple_of((len.next_power_of_two() / 16).max(32)), 0);
        let inputs = [
            (step::DRAWS, Tensor::from_vec(vec![self.rows.len() / DRAW_WORDS, DRAW_WORDS], self.rows)),
            (step::LISTS, Tensor::vector(self.lists)),
            (step::TOP, Tensor::from_vec(vec![self.top, 0], Vec::<u32>::new())),
        ];
        inputs.map(|(name, tensor)| (name.to_owned(), tensor))
    }
}

/// `top` is how many likeliest tokens a result has room for.
pub fn read_draw<'a>(words: &[u32; DRAW_WORDS], lists: &'a [u32], top: usize) -> Result<Draw<'a>, Fault> {
    let [tokens, forced, logprobs, repetition_penalty, temperature, top_k, top_p, min_p, low, high, ranges @ ..] =
        *words;
    let list = |index: usize, width: usize| {
        let (start, len) = (ranges[2 * index] as usize, ranges[2 * index + 1] as usize);
        lists.get(start..start + len).filter(|_| len.is_multiple_of(width)).ok_or(Fault::BadDraw)
    };
    let shifts = |words: &'a [u32]| {
        let (tokens, amounts) = words.split_at(words.len() / 2);
        Shifts { tokens, amounts: cast_slice(amounts) }
    };
    let logprobs = (logprobs as usize).checked_sub(1);
    if logprobs > Some(top) {
        return Err(Fault::BadDraw);
    }
    Ok(Draw {
        tokens: tokens as usize,
        forced: forced.checked_sub(1),
        logprobs,
        bias: shifts(list(0, 2)?),
        repeated: list(1, 1)?,
        repetition_penalty: f32::from_bits(repetition_penalty),
        penalties: shifts(list(2, 2)?),
        mask: list(3, 1)?,
        gaps: list(4, 2)?.as_chunks().0,
        temperature: f32::from_bits(temperature),
        top_k: top_k as usize,
        top_p: f32::from_bits(top_p),
        min_p: f32::from_bits(min_p),
        fraction: f64::from_bits(u64::from(high) << 32 | u64::from(low)),
    })
}

/// `words` must have room for all its likeliest tokens.
pub fn write_drawn(drawn: &Drawn, words: &mut [u32]) {
    words.fill(0);
    match drawn {
        Err(fault) => words[0] = *fault as u32,
        Ok(Choice { token, logprobs: None }) => words[1] = *token,
        Ok(Choice { token, logprobs: Some(Logprobs { logprob, top, .. }) }) => {
            words[1..DRAWN_WORDS].copy_from_slice(&[*token, logprob.to_bits(), top.len() as u32]);
            for (pair, &(token, logprob)) in words[DRAWN_WORDS..].as_chunks_mut().0.iter_mut().zip(top) {
                *pair = [token, logprob.to_bits()];
            }
        }
    }
}

/// `has_logprobs` if its draw asked for them.
pub fn read_drawn(words: &[u32], has_logprobs: bool) -> Drawn {
    let (&[status, token, logprob, count], rest) = words.split_first_chunk().ok_or(Fault::BadDraw)?;
    if status != 0 {
        let known = [Fault::NotFinite, Fault::NothingAllowed].into_iter().find(|&fault| fault as u32 == status);
        return Err(known.unwrap_or(Fault::BadDraw));
    }
    let top = rest.as_chunks().0.iter().take(count as usize).map(|&[token, logprob]| (token, f32::from_bits(logprob)));
    let logprobs = has_logprobs.then(|| Logprobs { token, logprob: f32::from_bits(logprob), top: top.collect() });
    Ok(Choice { token, logprobs })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packed(all: &[Draw<'_>]) -> [Tensor; 3] {
        let mut draws = Draws::default();
        all.iter().for_each(|draw| draws.push(draw));
        draws.into_inputs().map(|(_, tensor)| tensor)
    }

    #[test]
    fn draws_survive_their_words_and_neighbours_share_equal_lists() {
        let (tokens, amounts) = (Vec::from_iter(0..100), [0.5; 100]);
        let full = Draw {
            tokens: 7,
            forced: Some(0),
            logprobs: Some(3),
            bias: Shifts { tokens: &tokens, amounts: &amounts },
            repeated: &[4, 5, 6],
            repetition_penalty: 1.5,
            penalties: Shifts { tokens: &[2], amounts: &[-1.0] },
            mask: &[0b101],
            gaps: &[[1, 2], [4, 6]],
            temperature: 0.7,
            top_k: 5,
            top_p: 0.9,
            min_p: 0.1,
            fraction: 0.1,
        };
        let other = Draw { penalties: Shifts { tokens: &[2], amounts: &[-2.0] }, logprobs: Some(0), ..full };
        let all = [full, Draw::greedy(9), other];
        let [rows, lists, top] = packed(&all);
        assert_eq!((lists.shape(), top.shape()), (&[224][..], &[3, 0][..]));
        for (words, draw) in rows.data::<u32>().as_chunks().0.iter().zip(all) {
            assert_eq!(read_draw(words, lists.data(), 3), Ok(draw));
        }
    }

    #[test]
    fn a_draw_with_no_lists_takes_only_its_own_words() {
        let plain = Draw { temperature: 0.7, top_k: 40, top_p: 0.9, logprobs: Some(20), ..Draw::greedy(1 << 18) };
        assert_eq!(packed(&[plain]).map(|tensor| tensor.size_bytes()), [80, 0, 0]);
    }

    #[test]
    fn results_survive_their_words() {
        let logprobs = Some(Logprobs { token: 3, logprob: f32::NEG_INFINITY, top: vec![(1, -0.5)] });
        let faults = [Fault::NotFinite, Fault::NothingAllowed, Fault::BadDraw].map(Err);
        for drawn in [None, logprobs].map(|logprobs| Ok(Choice { token: 3, logprobs })).into_iter().chain(faults) {
            let mut words = [9; DRAWN_WORDS + 4];
            write_drawn(&drawn, &mut words);
            assert_eq!(read_drawn(&words, drawn.as_ref().is_ok_and(|it| it.logprobs.is_some())), drawn);
        }
    }
}
