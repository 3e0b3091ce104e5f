//! Puts launches' arguments into a table for device memory, as `entry.cu` reads it.

use std::hash::{Hash, Hasher};

use crate::Command;

/// Lists the launches that serve several calls, or all of them, and tells each its entry.
pub fn tabulate(commands: &mut [Command], lists_all: bool) -> Vec<u64> {
    let (mut entries, mut rows) = (Vec::new(), Vec::new());
    for command in commands {
        command.each_launch(&mut |launch| {
            launch.entry = (lists_all || launch.calls > 1).then_some(entries.len() as u32);
            if launch.entry.is_some() {
                entries.push((launch.calls as u64) << 32 | rows.len() as u64);
                rows.extend(&launch.words);
            }
        });
    }
    let first_row = entries.len() as u64;
    entries.into_iter().map(|entry| entry + first_row).chain(rows).collect()
}

/// Equal for lists that one graph can run, each from its own table of all launches.
///
/// Any grid gives the right result. The scale of the work counts only so that a graph's grids suit all who share it.
pub fn outline(commands: &mut [Command], mut hasher: blake3::Hasher) -> [u8; 32] {
    let (mut most_calls, mut blocks) = (1, 1);
    for command in commands.iter_mut() {
        command.each_launch(&mut |launch| {
            most_calls = launch.calls.max(most_calls);
            blocks += launch.calls * launch.blocks as usize;
        });
    }
    let mut bytes = Bytes(Vec::new());
    (commands, most_calls.next_power_of_two().ilog2().div_ceil(2), blocks.ilog2() / 2).hash(&mut bytes);
    hasher.update(&bytes.0).finalize().into()
}

/// Widens the grids of a graph that larger batches will share.
pub fn leave_room(commands: &mut [Command]) {
    for command in commands {
        command.each_launch(&mut |launch| launch.blocks += launch.blocks / 2);
    }
}

/// Collects what is hashed, for a hash that is too wide to collide.
struct Bytes(Vec<u8>);

impl Hasher for Bytes {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend(bytes);
    }

    fn finish(&self) -> u64 {
        self.0.len() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::Launch;

    fn launch(kernel: &str, calls: usize, words: &[u64]) -> Command {
        let (kernel, words) = (kernel.into(), words.into());
        Command::Launch(Launch { kernel, threads: 256, blocks: 3, calls, words, entry: None })
    }

    #[test]
    fn an_entry_has_the_count_of_its_rows_and_their_place() {
        let mut commands = [launch("a", 1, &[10]), launch("b", 2, &[20, 21, 22, 23])];
        assert_eq!(tabulate(&mut commands, false), [2 << 32 | 1, 20, 21, 22, 23]);
        assert_eq!(tabulate(&mut commands, true), [1 << 32 | 2, 2 << 32 | 3, 10, 20, 21, 22, 23]);
    }

    #[test]
    fn an_outline_has_the_kernels_and_not_their_arguments() {
        let of = |command| outline(&mut [command], blake3::Hasher::new());
        assert_eq!(of(launch("a", 2, &[1, 2])), of(launch("a", 3, &[3, 4, 5])));
        assert_ne!(of(launch("a", 2, &[1, 2])), of(launch("b", 2, &[1, 2])));
        assert_ne!(of(launch("a", 1, &[1])), of(launch("a", 64, &[1; 64])));
    }
}
