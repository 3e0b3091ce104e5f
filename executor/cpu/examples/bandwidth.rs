//! Prints how many bytes a second so many threads read from memory, with the number of streams that suits them best.

use std::hint::black_box;
use std::time::Instant;

const LINE_WORDS: usize = 8;
/// No cache could hold it.
const WORDS: usize = 1 << 27;

/// Reads one word of each line, which brings the whole line.
fn read<const STREAMS: usize>(words: &[u64]) -> u64 {
    let gap = words.len() / STREAMS / LINE_WORDS * LINE_WORDS;
    let line = |at: usize| (0..STREAMS).fold(0, |sum, stream| sum ^ words[stream * gap + at]);
    (0..gap).step_by(LINE_WORDS).fold(0, |sum, at| sum ^ line(at))
}

fn main() {
    let threads: usize = std::env::args().nth(1).and_then(|it| it.parse().ok()).expect("a number of threads");
    let mut memory = memmap2::MmapMut::map_anon(WORDS * size_of::<u64>()).expect("a gigabyte of memory");
    // As Millrace's weights are.
    #[cfg(target_os = "linux")]
    memory.advise(memmap2::Advice::HugePage).ok();
    memory.fill(1);
    let words: &[u64] = bytemuck::cast_slice(&memory);
    let seconds = |read: fn(&[u64]) -> u64| {
        let start = Instant::now();
        std::thread::scope(|scope| {
            for share in words.chunks(WORDS.div_ceil(threads)) {
                scope.spawn(move || black_box(read(share)));
            }
        });
        start.elapsed().as_secs_f64()
    };
    let ways = [read::<1>, read::<3>, read::<5>, read::<7>, read::<11>].repeat(4);
    println!("{}", memory.len() as f64 / ways.into_iter().map(seconds).fold(f64::INFINITY, f64::min));
}
