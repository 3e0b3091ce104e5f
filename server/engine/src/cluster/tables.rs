//! Page tables as they go to ranks: only what has changed, so that a step's bytes do not grow with its sequences.

use std::collections::HashMap;

use millrace_collectives::proto::PageTables;
use millrace_collectives::proto::page_tables::Row;
use millrace_generation::SequenceId;
use millrace_ir::Tensor;

/// One step's, without their padding.
#[derive(Default)]
pub(super) struct Tables {
    serial: u64,
    rows: Vec<Vec<u32>>,
}

/// The last tables that were sent, and whose each row was.
pub(super) struct Sent<Member = SequenceId> {
    tables: Tables,
    members: Vec<Member>,
}

impl<Member: Copy + Eq + std::hash::Hash> Sent<Member> {
    pub fn new() -> Self {
        Self { tables: Tables::default(), members: Vec::new() }
    }

    /// Describes the next step's tables, which have a row of `columns` for each member.
    pub fn advance(&mut self, serial: u64, members: &[Member], pages: &[i64], columns: usize) -> PageTables {
        let earlier: HashMap<_, _> = self.members.iter().copied().zip(0..).collect();
        let row = |(member, pages): (&Member, &[i64])| {
            let pages = &pages[..pages.iter().rposition(|&page| page != 0).map_or(0, |last| last + 1)];
            let (from, before) = earlier.get(member).map_or((0, &[][..]), |&at| (at, &self.tables.rows[at]));
            let kept = pages.iter().zip(before).take_while(|&(&now, &before)| now == i64::from(before)).count();
            Row { from: from as u32, kept: kept as u32, added: pages[kept..].iter().map(|&page| page as u32).collect() }
        };
        let rows = members.iter().zip(pages.chunks(columns.max(1))).map(row).collect();
        let changes = PageTables { base: self.tables.serial, columns: columns as u32, rows };
        (self.tables, self.members) = (self.tables.changed(serial, &changes).unwrap_or_default(), members.to_vec());
        changes
    }
}

impl Tables {
    /// `None` if the changes are to other tables than these.
    pub fn changed(&self, serial: u64, changes: &PageTables) -> Option<Self> {
        let row = |Row { from, kept, added }: &Row| {
            let earlier = self.rows.get(*from as usize).filter(|_| changes.base == self.serial);
            let row = [earlier.map_or(&[][..], |row| row).get(..*kept as usize)?, added].concat();
            (row.len() <= changes.columns as usize).then_some(row)
        };
        Some(Self { serial, rows: changes.rows.iter().map(row).collect::<Option<_>>()? })
    }

    pub fn padded(&self, columns: usize) -> Tensor {
        let mut pages = vec![0; self.rows.len() * columns];
        for (padded, row) in pages.chunks_mut(columns.max(1)).zip(&self.rows) {
            padded.iter_mut().zip(row).for_each(|(padded, &page)| *padded = i64::from(page));
        }
        Tensor::from_vec(vec![self.rows.len(), columns], pages)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_gets_the_same_tables_from_only_their_changes() {
        let (mut random, mut sent, mut received) = (fastrand::Rng::with_seed(1), Sent::new(), Tables::default());
        let (mut all, mut last) = (vec![Vec::<i64>::new(); 6], Vec::new());
        for serial in 1..500 {
            let mut members = Vec::from_iter((0..all.len()).filter(|_| random.u8(..8) > 0));
            random.shuffle(&mut members);
            let mut most_added = 0;
            for &member in &members {
                let row = &mut all[member];
                let kept = if random.u8(..40) == 0 { random.usize(..=row.len()) } else { row.len() };
                row.truncate(kept);
                let known = row.iter().rposition(|&page| page != 0).filter(|_| last.contains(&member));
                row.extend((0..random.usize(..3)).map(|_| random.i64(0..9)));
                most_added += row.len() - known.map_or(0, |last| last + 1);
            }
            let columns = all.iter().map(Vec::len).max().unwrap_or(0).next_power_of_two();
            let padded = |&member: &usize| all[member].iter().copied().chain(std::iter::repeat(0)).take(columns);
            let pages = Vec::from_iter(members.iter().flat_map(padded));
            let changes = sent.advance(serial, &members, &pages, columns);
            assert!(changes.rows.iter().map(|row| row.added.len()).sum::<usize>() <= most_added);
            let stale = Tables { serial: serial + 1, rows: received.rows.clone() };
            assert_eq!(stale.changed(serial, &changes).is_none(), changes.rows.iter().any(|row| row.kept > 0));
            received = received.changed(serial, &changes).unwrap();
            assert_eq!(received.padded(columns), Tensor::from_vec(vec![members.len(), columns], pages));
            last = members;
        }
    }
}
