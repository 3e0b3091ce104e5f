//! Brings samples to one rate, with no delay and no change of length.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use millrace_ir::{Error, Result};
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler as _};

use crate::fault::unsupported;

const RATES: RangeInclusive<u32> = 1000..=768_000;
/// The least length of a block at the lower of the two rates. The filter is as long, which makes it steep.
const BLOCK_SAMPLES: usize = 512;
/// A block holds whole periods of the two rates, which are long if those have no large common factor.
const MAX_PERIOD_SAMPLES: usize = 100_000;
/// For each sample of a block, with the tables of a transform whose length has a large prime factor.
const SAMPLE_BYTES: usize = 256;
/// For each sample that a packet leaves waiting, in a queue that grows by doubling.
const WAITING_BYTES: usize = 2 * size_of::<f32>();

pub struct Resampler {
    rate: u32,
    filter: Option<Filter>,
    ready: VecDeque<f32>,
}

struct Filter {
    rate: u32,
    fft: Fft<f32>,
    input: Vec<f32>,
    output: Vec<f32>,
    /// How many samples have gone in, and how many have come out with the delay.
    taken: usize,
    made: usize,
}

impl Resampler {
    pub fn to(rate: u32) -> Self {
        Self { rate, filter: None, ready: VecDeque::new() }
    }

    pub fn memory_bytes(from: u32, to: u32, packet_samples: usize) -> Result<usize> {
        let (input, output) = if from == to { (0, 0) } else { block(from, to)? };
        Ok(SAMPLE_BYTES * (input + output) + WAITING_BYTES * packet_samples * to.div_ceil(from) as usize)
    }

    pub fn add(&mut self, samples: &[f32], rate: u32) -> Result<()> {
        if self.filter.as_ref().is_some_and(|filter| filter.rate != rate) {
            self.flush()?;
        }
        if rate == self.rate {
            self.ready.extend(samples);
            return Ok(());
        }
        let filter = match &mut self.filter {
            Some(filter) => filter,
            none => none.insert(Filter::new(rate, self.rate)?),
        };
        filter.input.extend(samples);
        filter.taken += samples.len();
        filter.run(&mut self.ready, usize::MAX)
    }

    /// Makes ready all that has been added.
    pub fn flush(&mut self) -> Result<()> {
        let Some(mut filter) = self.filter.take() else { return Ok(()) };
        let end = filter.fft.output_delay() + (filter.taken * self.rate as usize).div_ceil(filter.rate as usize);
        while filter.made < end {
            filter.input.resize(filter.fft.input_frames_next(), 0.0);
            filter.run(&mut self.ready, end)?;
        }
        Ok(())
    }

    /// Moves what is ready, until `samples` has `len`.
    pub fn take(&mut self, samples: &mut Vec<f32>, len: usize) {
        samples.extend(self.ready.drain(..len.saturating_sub(samples.len()).min(self.ready.len())));
    }
}

impl Filter {
    fn new(from: u32, to: u32) -> Result<Self> {
        let (input, output) = block(from, to)?;
        let fft = Fft::new(from as usize, to as usize, input, 1, FixedSync::Both).map_err(internal)?;
        Ok(Self { rate: from, fft, input: Vec::new(), output: vec![0.0; output], taken: 0, made: 0 })
    }

    /// Filters each whole block, and passes on what lies between the delay and `end`.
    fn run(&mut self, ready: &mut VecDeque<f32>, end: usize) -> Result<()> {
        let (len, delay) = (self.output.len(), self.fft.output_delay());
        let mut blocks = self.input.chunks_exact(self.fft.input_frames_next());
        for block in &mut blocks {
            let input = InterleavedSlice::new(block, 1, block.len()).map_err(internal)?;
            let mut output = InterleavedSlice::new_mut(&mut self.output, 1, len).map_err(internal)?;
            self.fft.process_into_buffer(&input, &mut output, None).map_err(internal)?;
            ready.extend(&self.output[delay.saturating_sub(self.made)..len.min(end - self.made)]);
            self.made += len;
        }
        let used = self.input.len() - blocks.remainder().len();
        self.input.drain(..used);
        Ok(())
    }
}

/// A block's length before and after. Both are even, so that the delay of half a block is a whole number of samples.
fn block(from: u32, to: u32) -> Result<(usize, usize)> {
    let (mut factor, mut other) = (from, to);
    while other != 0 {
        (factor, other) = (other, factor % other);
    }
    let (input, output) = ((from / factor) as usize, (to / factor) as usize);
    if !RATES.contains(&from) || input > MAX_PERIOD_SAMPLES {
        return Err(unsupported(format_args!("a rate of {from} Hz")));
    }
    let periods = BLOCK_SAMPLES.div_ceil(input.min(output)).next_power_of_two().max(2);
    Ok((periods * input, periods * output))
}

fn internal(error: impl ToString) -> Error {
    Error::internal(error.to_string()).within("resampling")
}
