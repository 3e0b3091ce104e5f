//! Real sidecars and members on loopback, with a directory in memory. Each node has a runtime that a test can kill.

mod directory;
mod faults;
mod groups;
mod harness;
mod network;
mod resolution;
mod steps;
