//! The Open Inference Protocol's HTTP bodies: JSON, followed by any binary tensors.

mod bounded;
mod coding;
mod json_data;
mod reply;
mod request;
mod text;

pub use bounded::Pairs;
pub use coding::Coding;
pub use millrace_engine::tensors::{Admit, Datatype, Layout, binary};
pub use millrace_engine::text::{decode_json, decode_text, parsed_bytes};
pub use reply::{InferResponse, ReplyForm};
pub use request::{InferRequest, RequestParameters, decode};
pub use text::admit_text;
