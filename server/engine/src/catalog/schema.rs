//! The executor's choices, as the OpenAPI spec lists them.

use std::borrow::Cow;

use millrace_checkpoints::{Medium, Pooling, Task};
use millrace_compiler::Quantize;
use utoipa::openapi::{ObjectBuilder, RefOr, Schema, Type};
use utoipa::{PartialSchema, ToSchema};

macro_rules! names {
    ($stand_in:ident, $choice:ident, $description:literal) => {
        /// Stands for a choice's name in the spec.
        pub enum $stand_in {}

        impl PartialSchema for $stand_in {
            fn schema() -> RefOr<Schema> {
                let names = $choice::ALL.map(|choice| serde_json::json!(choice));
                ObjectBuilder::new()
                    .schema_type(Type::String)
                    .enum_values(Some(names))
                    .description(Some($description))
                    .into()
            }
        }

        impl ToSchema for $stand_in {
            fn name() -> Cow<'static, str> {
                stringify!($choice).into()
            }
        }
    };
}

names!(TaskName, Task, "What a model does with what it is sent.");
names!(MediumName, Medium, "What a model's task is done on.");
names!(PoolingName, Pooling, "How the hidden states of a text's tokens, or of a picture's patches, become one vector.");
names!(QuantizeName, Quantize, "How narrow the weights are made when compiling. It changes the answers a little.");
