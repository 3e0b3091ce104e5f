//! What the inference protocol and Triton's extensions mean, whichever transport carries them.

mod classification;
pub mod config;
mod describe;
mod labels;
mod repository;
mod statistics;

pub use classification::Ranking;
pub use describe::{model_config, server_metadata};
pub use labels::Labels;
pub use repository::{Expected, Override};
pub use statistics::Counters;

/// Generated from `server/proto/inference.proto`.
pub mod messages {
    include!(concat!(env!("OUT_DIR"), "/inference.rs"));

    fn data_type_by_name<S: serde::Serializer>(number: &i32, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(DataType::try_from(*number).unwrap_or_default().as_str_name())
    }
}

/// Generated from `server/proto/health.proto`.
pub mod health {
    include!(concat!(env!("OUT_DIR"), "/grpc.health.v1.rs"));
}
