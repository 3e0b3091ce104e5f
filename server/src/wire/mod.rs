//! The Open Inference Protocol's HTTP bodies: JSON, followed by any binary tensors.

pub mod binary;
mod bounded;
mod coding;
mod json_data;
mod layout;
mod reply;
mod request;
mod text;

pub use bounded::Pairs;
pub use coding::Coding;
pub use layout::{Datatype, Layout};
pub use reply::{InferResponse, ReplyForm};
pub use request::{Admit, InferRequest, RequestParameters, decode};
pub use text::{admit_text, decode_text};
