//! Models and their versions: what is stored, and how this server keeps up with it.

mod catalog;
mod deploy;
mod files;
mod names;
mod pin;
mod readiness;
mod reshape;
mod rollout;
mod route;
mod settings;
mod signature;
mod spool;
pub mod upkeep;
mod version;

pub use catalog::{Catalog, Model};
pub use deploy::Upload;
pub use files::Files;
pub use names::{Which, check_file_count, check_file_name, check_model_name, parse_version_number};
pub use pin::{pin, pinned};
pub use reshape::{Reshape, reshape_all};
use route::Route;
pub use settings::{Classes, InitialState, Precision, Settings, StatePair, StepOrder};
pub use signature::{Dimension, Signature, TensorInfo};
pub use spool::Spool;
pub use version::Version;
