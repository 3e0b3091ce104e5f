//! Chooses each row's token. `cu/sample.cu` has the method.

use millrace_ir::{DType, Error};

use super::Node;
use super::launch::arguments;
use crate::source::THREADS;
use crate::{Lowered, Source};

/// `SLICE` and `BUCKETS` in `sample.cu` are the same, and its `Survey` and `Summary` have so many words.
const SLICE: usize = 8 * THREADS;
const BUCKETS: usize = 8 * THREADS;
const SURVEY_WORDS: usize = 4;
const SUMMARY_WORDS: usize = 4;
/// The last kernel gives each slice a thread.
const MOST_LOGITS: usize = SLICE * THREADS;

macro_rules! stage {
    ($stem:literal) => {
        Source::new($stem, concat!(include_str!("cu/sample.cu"), include_str!(concat!("cu/", $stem, ".cu"))), &[])
    };
}

pub fn lower(node: &Node<'_>) -> Option<Lowered> {
    node.size(0, 1).filter(|width| (1..=MOST_LOGITS).contains(width))?;
    let stages = [stage!("sample_survey"), stage!("sample_count"), stage!("sample_sift"), stage!("sample_pick")];
    Some(Lowered::new(stages.to_vec(), move |call, stream| {
        let (logits, draws, lists, top) = (call.tensor(0)?, call.tensor(1)?, call.tensor(2)?, call.tensor(3)?.shape[0]);
        let &[rows, width @ 1..=MOST_LOGITS] = &logits.shape[..] else {
            return Err(Error::internal("a row has other logits than its plan says"));
        };
        let slices = width.div_ceil(SLICE);
        let mut words = Vec::from([&call.results[0], logits, draws].map(|tensor| tensor.address as i64));
        words.push(if lists.len() > 0 { lists.address as i64 } else { 0 });
        let scratch = [
            (DType::F32, width),
            (DType::U32, width),
            (DType::U64, SUMMARY_WORDS),
            (DType::U64, slices * SURVEY_WORDS),
            (DType::U64, BUCKETS),
            (DType::U64, slices * top.max(1)),
        ];
        for (dtype, len) in scratch {
            words.push(stream.scratch(dtype, vec![rows, len])?.address as i64);
        }
        words.extend([rows, width, slices, lists.len(), top].map(|size| size as i64));
        for (stage, blocks) in stages.iter().zip([slices, slices, slices, 1]) {
            stream.launch_blocks(stage, rows * blocks, arguments![words.clone()]);
        }
        Ok(())
    }))
}
