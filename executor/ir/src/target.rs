//! Devices, and what the compiler may ask of them.

use serde::{Deserialize, Serialize};

use crate::{Op, Value};

/// Where a value lives or a region runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Device {
    /// The host.
    #[default]
    Cpu,
    Cuda,
}

impl Device {
    pub const ALL: [Self; 2] = [Self::Cpu, Self::Cuda];

    /// Its position in [`Self::ALL`].
    pub fn index(self) -> usize {
        self as usize
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
        }
    }
}

/// What the compiler may ask of a back end, without needing its hardware.
pub trait Target {
    /// Part of a plan's key.
    fn name(&self) -> &str;

    /// Whether there is a tuned kernel for this operator. `operands` holds `None` for one that is left out.
    ///
    /// The compiler makes a fused operator only if there is. A step that the target's device has no kernel for runs on
    /// the CPU, which takes everything. Views and arithmetic on shapes are never asked about.
    fn supports(&self, op: &Op, operands: &[Option<&Value>]) -> bool;

    fn device(&self) -> Device {
        Device::Cpu
    }

    /// The positions of the operands that the kernel reads as launch parameters, which stay on the host.
    fn host_operands(&self, _op: &Op) -> &[usize] {
        &[]
    }

    /// The speeds by which placement weighs this target against the CPU.
    fn speeds(&self) -> Speeds {
        Speeds::of(self.device())
    }
}

/// Rough figures for a device. Only their ratios to the CPU's matter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Speeds {
    pub operations_per_ns: u64,
    /// Reading and writing the device's own memory.
    pub bytes_per_ns: u64,
    pub launch_ns: u64,
    /// Copying to or from the host.
    pub copied_bytes_per_ns: u64,
    /// Starting such a copy and waiting for it.
    pub copy_ns: u64,
}

impl Speeds {
    pub const fn of(device: Device) -> Self {
        match device {
            Device::Cpu => {
                Self { operations_per_ns: 100, bytes_per_ns: 20, launch_ns: 200, copied_bytes_per_ns: 20, copy_ns: 0 }
            }
            Device::Cuda => Self {
                operations_per_ns: 10_000,
                bytes_per_ns: 1_000,
                launch_ns: 2_000,
                copied_bytes_per_ns: 12,
                copy_ns: 10_000,
            },
        }
    }
}
