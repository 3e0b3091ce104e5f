//! The sidecar, its gRPC protocol and its client.
