//! Scratch memory that grows with the operands is charged before it is taken.

use std::cell::Cell;

use millrace_ir::heap::{self, Budget};
use millrace_ir::{Error, ErrorKind, Op, Result, Tensor};
use millrace_ops::NoBlocks;
use millrace_ops::fused::ChannelsLast;

use crate::harness::{CPUS, launch_within};

struct Room(Cell<usize>);

impl Budget for Room {
    fn take(&self, bytes: usize) -> Result<()> {
        self.0.set(self.0.get().checked_sub(bytes).ok_or_else(|| Error::too_large("no room"))?);
        Ok(())
    }
}

#[test]
fn a_convolution_is_charged_for_its_copies_of_long_windows() {
    // A block of 72 such windows takes 4.5 MiB, and the packed weights 1 MiB at most.
    const TAPS: usize = 1 << 14;
    let filled = |shape: [usize; 3], value: f32| Tensor::from_vec(shape.to_vec(), vec![value; shape.iter().product()]);
    let cpu = &CPUS[0][0];
    let launch = |name: &str, shapes: [[usize; 3]; 2], like: &Tensor, room: usize| {
        let (op, operands) = (ChannelsLast::wrap(&Op::new(name)), shapes.map(|shape| Some(filled(shape, 1.0))));
        let launched = heap::within(&Room(Cell::new(room)), || launch_within(&NoBlocks, cpu, &op, &operands, like));
        launched.map(Option::unwrap).and_then(|(outcome, result)| outcome.map(|()| result)).map_err(|error| error.kind)
    };
    let (shapes, sums) = ([[1, TAPS + 71, 1], [2, 1, TAPS]], filled([1, 72, 2], TAPS as f32));
    assert_eq!(launch("Conv", shapes, &sums, 3 << 20), Err(ErrorKind::TooLarge));
    assert_eq!(launch("Conv", shapes, &sums, 8 << 20), Ok(sums));
    let spread = filled([1, TAPS, 2], 1.0);
    assert_eq!(launch("ConvTranspose", [[1, 1, 1], [1, 2, TAPS]], &spread, 3 << 20), Err(ErrorKind::TooLarge));
}
