//! Owns this server's copy of the stored models: their versions, settings, signatures, files and routes.

mod assets;
mod calls;
mod files;
mod initial_state;
mod labels;
mod models;
mod names;
mod reshape;
mod route;
#[cfg(feature = "schema")]
pub mod schema;
mod settings;
mod signature;
mod version;

pub(crate) use assets::Sources;
pub use assets::{Assets, Generating, ServedTask};
pub(crate) use calls::Callees;
pub use files::Files;
pub(crate) use initial_state::{InitialValues, check_state, state_tensor};
pub use labels::Labels;
pub use models::{Catalog, Model};
pub(crate) use models::{no_such_model, no_such_version};
pub use names::{Which, check_file_count, check_file_name, check_model_name, parse_version_number};
pub use reshape::Reshape;
pub(crate) use reshape::reshape_all;
pub use route::Route;
pub use settings::{Classes, InitialState, Settings, StatePair, StepOrder};
pub use signature::{Dimension, Signature, TensorInfo, is_shown};
pub use version::Version;
