//! Generates the gRPC messages, packs the API browser's files, and names the build.

use std::error::Error;
use std::fs::{self, File};
use std::io::{self, Cursor};
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;
use zip::ZipArchive;

type Result = std::result::Result<(), Box<dyn Error>>;

/// These are HTTP replies too.
const ALSO_JSON: [&str; 20] = [
    "BatchStatistics",
    "ConfigInitialState",
    "ConfigInput",
    "ConfigOutput",
    "ConfigReshape",
    "ConfigState",
    "DynamicBatching",
    "EnsembleScheduling",
    "EnsembleStep",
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
        &[
            "dynamic_batching",
            "sequence_batching",
            "ensemble_scheduling",
            "reshape",
            "label_filename",
            "zero_data",
            "data_file",
        ],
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
    name_build()?;
    generate_messages()?;
    pack_swagger_ui(&PathBuf::from(std::env::var("OUT_DIR")?))
}

/// Names the build by the sources that decide a plan, so that a plan from any other build is never reused. It is done
/// here, and not in the compiler's crate, so that editing a kernel rebuilds no compiler.
fn name_build() -> Result {
    let mut hasher = blake3::Hasher::new();
    // The back ends decide what is fused and where it runs, so they count too.
    for name in ["ir", "sampling", "ops", "formats", "checkpoints", "compiler", "cpu", "cuda"] {
        let source = format!("executor/{name}/src");
        println!("cargo::rerun-if-changed={source}");
        hash_folder(Path::new(&source), &mut hasher)?;
    }
    println!("cargo::rustc-env=MILLRACE_BUILD={}", &hasher.finalize().to_hex()[..16]);
    Ok(())
}

fn hash_folder(folder: &Path, hasher: &mut blake3::Hasher) -> io::Result<()> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    for path in paths {
        if path.is_dir() {
            hash_folder(&path, hasher)?;
        } else {
            hasher.update(&fs::read(path)?);
        }
    }
    Ok(())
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
