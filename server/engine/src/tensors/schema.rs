//! Datatypes, as the OpenAPI spec lists them.

use std::borrow::Cow;

use millrace_ir::DType;
use utoipa::openapi::{ObjectBuilder, RefOr, Schema, Type};
use utoipa::{PartialSchema, ToSchema};

/// Stands for a datatype's name in the spec.
pub enum Datatype {}

impl PartialSchema for Datatype {
    fn schema() -> RefOr<Schema> {
        let names = ObjectBuilder::new().schema_type(Type::String).enum_values(Some(DType::all().map(DType::name)));
        names.description(Some("The type of a tensor's elements.")).into()
    }
}

impl ToSchema for Datatype {
    fn name() -> Cow<'static, str> {
        "Datatype".into()
    }
}
