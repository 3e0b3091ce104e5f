//! The CCITT codings of a TIFF's black and white rows. The `tiff` crate has only Group 4, in one order of bits.

use fax::BitReader;
use fax::maps::{Mode, black, mode, white};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Coding {
    /// Runs, with each row starting on a byte.
    Huffman,
    /// Each row follows an end-of-line code. If `is_mixed`, a bit then says whether it is runs or differences.
    Group3 { is_mixed: bool },
    /// Differences from the row above.
    Group4,
}

struct Bits<'a> {
    data: &'a [u8],
    at: usize,
}

impl BitReader for Bits<'_> {
    type Error = ();

    /// The tables look ahead of the last code, and find zeros there.
    fn peek(&self, bits: u8) -> Option<u16> {
        let word = u32::from_be_bytes([0, 1, 2, 3].map(|next| *self.data.get(self.at / 8 + next).unwrap_or(&0)));
        Some((word << (self.at % 8)).unbounded_shr(32 - u32::from(bits)) as u16)
    }

    fn consume(&mut self, bits: u8) -> Result<(), ()> {
        self.at += usize::from(bits);
        if self.at <= 8 * self.data.len() { Ok(()) } else { Err(()) }
    }

    fn bits_to_byte_boundary(&self) -> u8 {
        (self.at.wrapping_neg() % 8) as u8
    }
}

impl Bits<'_> {
    fn next(&mut self) -> Option<bool> {
        let bit = self.peek(1)?;
        self.consume(1).ok().map(|()| bit == 1)
    }

    fn skip_end_of_line(&mut self) -> Option<()> {
        let start = self.at;
        while !self.next()? {}
        (self.at - start >= 12).then_some(())
    }

    /// Paints a run from `start`, and gives its end.
    fn run(&mut self, row: &mut [u8], mut start: usize, color: u8) -> Option<usize> {
        loop {
            let len = usize::from(if color == 0 { white::decode(self) } else { black::decode(self) }?);
            row.get_mut(start..start + len)?.fill(color);
            start += len;
            if len < 64 {
                return Some(start);
            }
        }
    }

    fn runs(&mut self, row: &mut [u8]) -> Option<()> {
        let (mut at, mut color) = (0, 0);
        while at < row.len() {
            (at, color) = (self.run(row, at, color)?, color ^ 1);
        }
        Some(())
    }

    /// `changes` are where the row above changes colour, the first of them to black.
    fn differences(&mut self, row: &mut [u8], changes: &[u32]) -> Option<()> {
        let width = row.len();
        let change = |index: usize| changes.get(index).map_or(width, |&at| at as usize);
        // Before the first code, a change at 0 lies ahead too.
        let (mut at, mut ahead, mut color, mut passed) = (0, 0, 0, 0);
        while at < width {
            while change(passed) < ahead {
                passed += 1;
            }
            let opposite = passed + ((passed & 1) ^ usize::from(color));
            match mode::decode(self)? {
                Mode::Pass => {
                    row.get_mut(at..change(opposite + 1))?.fill(color);
                    at = change(opposite + 1);
                }
                Mode::Vertical(shift) => {
                    let end = change(opposite).checked_add_signed(shift.into())?;
                    row.get_mut(at..end)?.fill(color);
                    (at, color) = (end, color ^ 1);
                }
                Mode::Horizontal => {
                    at = self.run(row, at, color)?;
                    at = self.run(row, at, color ^ 1)?;
                }
                Mode::Extension | Mode::EOF => return None,
            }
            ahead = at + 1;
        }
        Some(())
    }
}

/// Fills rows of `width` with a byte for each pixel: 0 in a white run and 1 in a black one.
pub fn decode(data: &[u8], coding: Coding, width: usize, rows: &mut [u8]) -> Option<()> {
    let (mut bits, mut changes) = (Bits { data, at: 0 }, Vec::with_capacity(width));
    for row in rows.chunks_exact_mut(width) {
        let is_runs = match coding {
            Coding::Huffman => bits.consume(bits.bits_to_byte_boundary()).is_ok(),
            Coding::Group3 { is_mixed } => {
                bits.skip_end_of_line()?;
                !is_mixed || bits.next()?
            }
            Coding::Group4 => false,
        };
        if is_runs { bits.runs(row) } else { bits.differences(row, &changes) }?;
        changes.clear();
        for (at, &color) in (0..).zip(&*row) {
            if usize::from(color) != changes.len() % 2 {
                changes.push(at);
            }
        }
    }
    Some(())
}
