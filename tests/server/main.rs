//! Tests through the real binary, in one executable so that it is linked once. `tests/run` provides what they need.

mod harness;

mod bad_requests;
mod bad_uploads;
mod caches;
mod checkpoints;
mod client_commands;
mod cluster;
mod cluster_faults;
mod command_line;
mod connections;
mod data_folder;
mod durability;
mod ensembles;
mod examples;
mod hub;
mod inference;
mod keys;
mod logs;
mod manual;
mod memory;
mod models;
mod operations;
mod peers;
mod pipelines;
mod postgres;
mod postgres_tls;
mod released;
mod repositories;
mod rollouts;
mod scheduling;
mod secret_files;
mod sequences;
mod served_files;
mod triton_configs;
mod waits;
