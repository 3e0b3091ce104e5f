//! Decides which stretches of launches are worth a CUDA graph, and keeps a bounded number of those.
//!
//! A *shared* graph reads its kernels' arguments from a table, and serves all stretches that have its outline. Shapes
//! that keep coming get a graph of their *own*, with the arguments built in, which spares each kernel two loads.

use std::sync::Arc;

use millrace_runtime::StretchKey as Key;

use super::recent::Recent;

/// Of all graphs together, and so a bound on the driver's memory. Each graph counts as having some more.
const MOST_COMMANDS: usize = 1 << 16;
const COMMANDS_OF_ENTRY: usize = 32;
/// Of the tables of recent shapes, which spare lowering them again.
const MOST_TABLE_WORDS: usize = 1 << 18;
const WORDS_OF_ENTRY: usize = 16;
/// Shapes get their own graph after so many uses in a row, with no more than so many runs from each to the next.
const STREAK: u32 = 8;
const LONGEST_GAP: u64 = 8;
/// Another thread can break a capture, so one failure says little.
const MOST_FAILURES: u32 = 3;

pub enum Recalled<'a, G> {
    Own(&'a G),
    Shared(&'a G, Arc<[u64]>),
    /// The stretch must be lowered, and then captured as a graph of its own.
    Frequent,
    /// The stretch must be lowered.
    Unknown,
}

pub enum Advice<'a, G> {
    Replay(&'a G),
    /// It has run before, so the libraries have nothing left to load or choose.
    Capture,
    Launch,
}

struct Entry<G> {
    graph: Option<G>,
    failures: u32,
}

struct Shapes {
    outline: Key,
    table: Arc<[u64]>,
    streak: u32,
}

pub struct Graphs<G> {
    /// By the key of an outline or of shapes.
    graphs: Recent<Entry<G>>,
    shapes: Recent<Shapes>,
    runs: u64,
    /// Names the lane's addresses, for what is kept elsewhere and must not outlive these graphs.
    pub serial: u64,
}

impl<G> Graphs<G> {
    pub fn new() -> Self {
        Self { graphs: Recent::new(), shapes: Recent::new(), runs: 0, serial: super::gpu::next_serial() }
    }

    pub fn recall(&mut self, key: &Key) -> Recalled<'_, G> {
        let own = self.graphs.touch(key, self.runs).map(|(entry, _)| (entry.graph.is_some(), entry.failures));
        if let Some((true, _)) = own {
            return self.graph(key).map_or(Recalled::Unknown, Recalled::Own);
        }
        let Some((shapes, gap)) = self.shapes.touch(key, self.runs) else { return Recalled::Unknown };
        shapes.streak = if gap <= LONGEST_GAP { shapes.streak.saturating_add(1) } else { 0 };
        if shapes.streak >= STREAK && own.is_none_or(|(_, failures)| failures < MOST_FAILURES) {
            return Recalled::Frequent;
        }
        let (outline, table) = (shapes.outline, shapes.table.clone());
        self.graph(&outline).map_or(Recalled::Unknown, |graph| Recalled::Shared(graph, table))
    }

    fn graph(&mut self, key: &Key) -> Option<&G> {
        self.graphs.touch(key, self.runs)?.0.graph.as_ref()
    }

    /// For a stretch that has been lowered to this outline and this table.
    pub fn advise(&mut self, key: Key, outline: Key, table: Arc<[u64]>) -> Advice<'_, G> {
        if self.shapes.touch(&key, self.runs).is_none() {
            self.shapes.insert(key, WORDS_OF_ENTRY + table.len(), self.runs, Shapes { outline, table, streak: 0 });
        }
        if self.graphs.touch(&outline, self.runs).is_none() {
            self.graphs.insert(outline, COMMANDS_OF_ENTRY, self.runs, Entry { graph: None, failures: 0 });
            return Advice::Launch;
        }
        match self.graphs.touch(&outline, self.runs) {
            Some((Entry { graph: Some(graph), .. }, _)) => Advice::Replay(graph),
            Some((Entry { failures: ..MOST_FAILURES, .. }, _)) => Advice::Capture,
            _ => Advice::Launch,
        }
    }

    /// `graph` is `None` if the capture failed.
    pub fn note_capture(&mut self, key: Key, graph: Option<G>, commands: usize) {
        let failures = self.graphs.touch(&key, self.runs).map_or(0, |(entry, _)| entry.failures);
        let size = COMMANDS_OF_ENTRY + if graph.is_some() { commands } else { 0 };
        self.graphs.insert(key, size, self.runs, Entry { failures: failures + u32::from(graph.is_none()), graph });
    }

    /// Call this only when no graph is running.
    pub fn end_run(&mut self) {
        self.runs += 1;
        self.graphs.trim(MOST_COMMANDS);
        self.shapes.trim(MOST_TABLE_WORDS);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(kind: u8, number: u32) -> Key {
        *blake3::Hasher::new().update(&[kind]).update(&number.to_le_bytes()).finalize().as_bytes()
    }

    /// Follows the advice for shapes whose outline is their hundreds, and names it. Capitals had to be lowered.
    fn run(graphs: &mut Graphs<Key>, number: u32, can_capture: bool) -> char {
        let (shapes, outline) = (key(0, number), key(1, number / 100));
        graphs.end_run();
        let (captured, letter) = match graphs.recall(&shapes) {
            Recalled::Own(graph) if *graph == shapes => return 'o',
            Recalled::Shared(graph, table) if (*graph, table[0]) == (outline, number.into()) => return 's',
            Recalled::Own(_) | Recalled::Shared(..) => panic!("another stretch's graph"),
            Recalled::Frequent => (shapes, 'O'),
            Recalled::Unknown => match graphs.advise(shapes, outline, [number.into(); 100].into()) {
                Advice::Replay(graph) => return if *graph == outline { 'S' } else { '?' },
                Advice::Launch => return 'L',
                Advice::Capture => (outline, 'C'),
            },
        };
        graphs.note_capture(captured, can_capture.then_some(captured), 100);
        letter
    }

    #[test]
    fn an_outline_that_repeats_is_shared_and_shapes_that_keep_coming_get_their_own() {
        let mut graphs = Graphs::new();
        assert_eq!(String::from_iter([1, 2, 3, 1, 100, 2].map(|number| run(&mut graphs, number, true))), "LCSsLs");
        assert_eq!(String::from_iter([5; 11].map(|number| run(&mut graphs, number, true))), "SsssssssOoo");
        assert!((0..2000).all(|turn| "Ss".contains(run(&mut graphs, 10 + turn % 50, true))));
    }

    #[test]
    fn a_capture_that_failed_is_tried_again_a_few_times() {
        let mut graphs = Graphs::new();
        assert_eq!(String::from_iter([false, false, true, true].map(|works| run(&mut graphs, 1, works))), "LCCs");
        assert_eq!(String::from_iter([100; 13].map(|number| run(&mut graphs, number, false))), "LCCCLLLLOOOLL");
    }

    #[test]
    fn a_full_cache_keeps_what_is_used_and_takes_what_is_new() {
        let mut graphs = Graphs::new();
        for hundreds in 1..4000 {
            let letters = String::from_iter(
                [0, 100 * hundreds, 100 * hundreds, 100 * hundreds].map(|it| run(&mut graphs, it, true)),
            );
            assert!(hundreds < 10 || letters == "oLCs", "{hundreds}: {letters}");
            graphs.end_run();
            assert!(graphs.graphs.size() <= MOST_COMMANDS && graphs.shapes.size() <= MOST_TABLE_WORDS);
        }
    }
}
