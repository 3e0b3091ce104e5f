//! What the inference protocol and Triton's extensions mean, whichever transport carries them.

mod classification;
pub mod config;
mod describe;
pub mod ensemble;
mod infer;
mod repository;
mod statistics;

pub use describe::{model_config, model_metadata, server_metadata};
pub use infer::DecodedRequest;
pub use repository::{Expected, Override, load_model, repository_index, unload_model};
pub use statistics::statistics;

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
