//! Generates the gRPC messages, and packs the API browser's files.

use std::error::Error;
use std::fs::File;
use std::io::{self, Cursor};
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;
use zip::ZipArchive;

type Result = std::result::Result<(), Box<dyn Error>>;

/// These are HTTP replies too.
const ALSO_JSON: [&str; 18] = [
    "BatchStatistics",
    "ConfigInitialState",
    "ConfigInput",
    "ConfigOutput",
    "ConfigReshape",
    "ConfigState",
    "DynamicBatching",
    "IndexEntry",
    "MemoryUsage",
    "ModelConfig",
    "ModelMetadata",
    "RequestStatistics",
    "SequenceBatching",
    "ServerMetadata",
    "Statistics",
    "Tally",
    "TensorMetadata",
    "VersionStatistics",
];

/// Attributes for the JSON of fields, by the ends of their paths. Protobuf makes every nested message optional.
const JSON_FIELDS: [(&[&str], &str); 4] = [
    (
        &["dynamic_batching", "sequence_batching", "reshape", "label_filename", "zero_data", "data_file"],
        r#"#[serde(skip_serializing_if = "Option::is_none")] #[schema(nullable = false)]"#,
    ),
    (
        &[
            "inference_stats",
            "success",
            "fail",
            "queue",
            "compute_input",
            "compute_infer",
            "compute_output",
            "cache_hit",
            "cache_miss",
        ],
        "#[schema(required, nullable = false)]",
    ),
    (
        &["data_type"],
        r#"#[serde(serialize_with = "data_type_by_name")] #[schema(value_type = String, example = "TYPE_FP32")]"#,
    ),
    (&["TensorMetadata.datatype"], "#[schema(value_type = crate::wire::Datatype)]"),
];

fn main() -> Result {
    println!("cargo::rerun-if-changed=server/build.rs");
    println!("cargo::rerun-if-changed=server/proto");
    generate_messages()?;
    pack_swagger_ui(&PathBuf::from(std::env::var("OUT_DIR")?))
}

fn generate_messages() -> Result {
    let mut config = tonic_prost_build::Config::new();
    config.bytes(["."]).btree_map(["."]);
    config.enum_attribute(
        "parameter_choice",
        r#"#[expect(clippy::enum_variant_names, reason = "the protocol's names")]"#,
    );
    for message in ALSO_JSON {
        config.message_attribute(format!(".inference.{message}"), "#[derive(serde::Serialize, utoipa::ToSchema)]");
    }
    for (fields, attributes) in JSON_FIELDS {
        for field in fields {
            config.field_attribute(field, attributes);
        }
    }
    Ok(config.compile_fds(protox::compile(["inference.proto", "health.proto"], ["server/proto"])?)?)
}

/// Only the two files that the page uses, compressed: a tenth of what the whole of Swagger UI would add to the binary.
fn pack_swagger_ui(folder: &Path) -> Result {
    let mut archive = ZipArchive::new(Cursor::new(utoipa_swagger_ui_vendored::SWAGGER_UI_VENDORED))?;
    let root = archive.by_index(0)?.name()?.to_string();
    for name in ["swagger-ui-bundle.js", "swagger-ui.css"] {
        let mut packed = GzEncoder::new(File::create(folder.join(format!("{name}.gz")))?, Compression::default());
        io::copy(&mut archive.by_name(&format!("{root}dist/{name}"))?, &mut packed)?;
        packed.finish()?;
    }
    Ok(())
}
