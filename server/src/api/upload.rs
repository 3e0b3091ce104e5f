//! Receiving a new version: a bare program, or a form with its files and settings.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use millrace_engine::Engine;
use millrace_engine::catalog::{
    Settings, Which, check_file_count, check_file_name, check_model_name, parse_version_number,
};
use millrace_engine::deploy::{Spool, Started, Upload};
use millrace_engine::error::{Error, Result};
use millrace_engine::loading::LocalBlobs;
use millrace_store::{Blob, Content, Duplicates};
use multer::{Field, Multipart};
use parking_lot::Mutex;
use utoipa::ToSchema;

use super::body::{Chunks, HeldText, SizeLimit};
use super::error::ApiResult;
use super::extract::{InPath, ModelPath, header};
use super::models::{Binary, VersionInfo};
use super::upload_status::{UploadStatus, accepted, preferred_wait};
use super::{Calling, State};

/// The most of a form that is held in memory: one text part, or what lies between two parts.
const MAX_HELD_BYTES: usize = 8 << 20;
/// The chunks that are on their way to a file.
const UNCOUNTED_BYTES: usize = 512 << 10;

/// Parts may come in any order.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes a body")]
struct UploadForm {
    /// An ONNX file or a JSON program.
    #[schema(value_type = Option<String>, format = Binary, nullable = false)]
    program: Option<Vec<u8>>,
    /// The files that go with the program, such as external data, each under its file name.
    #[schema(nullable = false, example = json!([]))]
    file: Option<Vec<Binary>>,
    #[schema(nullable = false)]
    settings: Option<Settings>,
    /// In place of `program`: the version whose program, files and pins to use. Any `file` is added to them.
    #[schema(nullable = false, example = "")]
    from: Option<String>,
    /// The number to take, above all that the model has had. If that version has this content, the reply is 200.
    #[schema(nullable = false, example = "")]
    version: Option<String>,
}

/// Upload a version
///
/// A body that is not a form is the program itself, as from `curl --data-binary @model.onnx`. The reply comes once the
/// version is compiled, loaded and durable. A refused upload stores nothing.
///
/// With `Prefer: respond-async` it comes once the body has arrived, as a 202 with a status to follow.
#[utoipa::path(
    post, path = "/v1/models/{name}/versions", tag = "models",
    params(
        ModelPath,
        ("Prefer" = Option<String>, Header, nullable = false, description = "`respond-async`, and perhaps `, wait=SECONDS` before a 202"),
    ),
    // Only the form is declared, since generators make broken SDKs of a body with two types.
    request_body(content = UploadForm, content_type = "multipart/form-data"),
    responses(
        (status = 201, description = "A new version", body = VersionInfo),
        (status = 200, description = "The newest version, which equals the upload", body = VersionInfo),
        (
            status = 202, description = "It is still being compiled", body = UploadStatus,
            headers(("Location" = String, description = "The path of its status")),
        ),
    )
)]
pub async fn upload_version(
    engine: State,
    caller: Calling,
    InPath(ModelPath { name }): InPath<ModelPath>,
    request: Request,
) -> ApiResult<Response> {
    check_model_name(&name)?;
    let (head, body) = request.into_parts();
    if let Some(coding) = header(&head.headers, CONTENT_ENCODING).filter(|coding| *coding != "identity") {
        return Err(
            Error::invalid(format!("an upload cannot have Content-Encoding {coding:?}; send it as it is")).into()
        );
    }
    let chunks = Chunks::new(body, SizeLimit { bytes: engine.limits.program_bytes, flag: "--max-program-bytes" })?;
    let content_type = header(&head.headers, CONTENT_TYPE).unwrap_or_default();
    let (number, upload) = if content_type.to_ascii_lowercase().starts_with("multipart/form-data") {
        let form = Form::read(&engine, chunks, content_type).await?;
        (form.version, form.into_upload(&engine, &name).await?)
    } else {
        (None, read_bare_program(&engine, chunks).await?)
    };
    let quota = caller.quota.clone();
    let deploy = {
        let (engine, name, duplicates) =
            (engine.clone(), name.clone(), number.map_or(Duplicates::Newest, Duplicates::Numbered));
        async move { engine.deploy(&caller, name, upload, duplicates).await }
    };
    let (version, is_new) = match preferred_wait(&head.headers) {
        None => deploy.await?,
        Some(wait) => match engine.uploads.start(&quota, name.clone(), wait, deploy).await {
            Started::Ended(deployed) => deployed?,
            Started::Running { id } => return Ok(accepted(&name, id)),
        },
    };
    Ok((if is_new { StatusCode::CREATED } else { StatusCode::OK }, Json(VersionInfo::of(&version))).into_response())
}

async fn read_bare_program(engine: &Engine, mut chunks: Chunks) -> Result<Upload> {
    let mut spool = Spool::new(engine.loader.scratch_folder())?;
    while let Some(chunk) = chunks.next().await? {
        spool = spool.append(&chunk).await?;
    }
    let (program, bytes) = spool.finish().await?;
    let bytes = LocalBlobs::from([(program.digest.clone(), bytes)]);
    Ok(Upload {
        content: Content { program, files: BTreeMap::new() },
        bytes,
        settings: Settings::default(),
        pins: None,
    })
}

struct Form {
    program: Option<Blob>,
    files: BTreeMap<String, Blob>,
    settings: Option<Settings>,
    from: Option<Which>,
    version: Option<u64>,
    bytes: LocalBlobs,
    /// What the parser has been fed since it last gave anything to be spooled. It would hold any amount.
    held: Arc<Mutex<HeldText>>,
}

impl Form {
    async fn read(engine: &Engine, chunks: Chunks, content_type: &str) -> Result<Self> {
        let held = Arc::new(Mutex::new(HeldText::new(engine, UNCOUNTED_BYTES)));
        let (program, files, settings, from, version, bytes) = Default::default();
        let mut form = Self { program, files, settings, from, version, bytes, held };
        let feed = stream::try_unfold((chunks, form.held.clone()), async |(mut chunks, held)| {
            // The parser takes all that is ready before it gives anything out.
            tokio::task::yield_now().await;
            let Some(chunk) = chunks.next().await? else { return Ok(None) };
            if held.lock().add(chunk.len())? > MAX_HELD_BYTES {
                return Err(Error::invalid("the form has over 8 MiB of settings, or of bytes that are in no part"));
            }
            Ok(Some((chunk, (chunks, held))))
        });
        let mut parts = Multipart::new(feed, multer::parse_boundary(content_type).map_err(form_error)?);
        while let Some(part) = parts.next_field().await.map_err(form_error)? {
            form.add(engine, part).await?;
        }
        Ok(form)
    }

    async fn add(&mut self, engine: &Engine, part: Field<'static>) -> Result<()> {
        match part.name().unwrap_or_default() {
            "program" if self.program.is_none() => self.program = Some(self.spool(engine, part).await?),
            "settings" if self.settings.is_none() => {
                let json = part.bytes().await.map_err(form_error)?;
                self.settings = Some(tokio::task::spawn_blocking(move || Settings::parse(&json)).await??);
            }
            "from" if self.from.is_none() => {
                self.from = Some(
                    part.text()
                        .await
                        .map_err(form_error)?
                        .trim()
                        .parse()
                        .map_err(|error: Error| error.within("from"))?,
                );
            }
            "version" if self.version.is_none() => {
                self.version = Some(parse_version_number(part.text().await.map_err(form_error)?.trim())?)
            }
            "file" => {
                let name = part.file_name().ok_or_else(|| Error::invalid("a file part needs a file name"))?.to_owned();
                check_file_name(&name)?;
                if self.files.contains_key(&name) {
                    return Err(Error::invalid(format!("the form has two files named {name:?}")));
                }
                check_file_count(self.files.len())?;
                let blob = self.spool(engine, part).await?;
                self.files.insert(name, blob);
            }
            name @ ("program" | "settings" | "from" | "version") => {
                return Err(Error::invalid(format!("the form has two {name} parts")));
            }
            name => {
                return Err(Error::invalid(format!(
                    "unknown part {name:?}; a form takes program, file, settings, from and version"
                )));
            }
        }
        Ok(())
    }

    async fn spool(&mut self, engine: &Engine, mut part: Field<'static>) -> Result<Blob> {
        let mut spool = Spool::new(engine.loader.scratch_folder())?;
        while let Some(chunk) = part.chunk().await.map_err(form_error)? {
            self.held.lock().clear();
            spool = spool.append(&chunk).await?;
        }
        let (blob, bytes) = spool.finish().await?;
        self.bytes.insert(blob.digest.clone(), bytes);
        Ok(blob)
    }

    async fn into_upload(self, engine: &Engine, model: &str) -> Result<Upload> {
        let (content, pins) = match (self.program, self.from) {
            (Some(program), None) => (Content { program, files: self.files }, None),
            (None, Some(which)) => {
                engine.feed.catch_up().await;
                let base = engine.catalog.get(model, which)?;
                let mut content = base.content.clone();
                content.files.extend(self.files);
                check_file_count(content.files.len().saturating_sub(1))?;
                (content, Some(base.calls()))
            }
            (Some(_), Some(_)) => {
                return Err(Error::invalid("from stands in for program; send one or the other"));
            }
            (None, None) => {
                return Err(Error::invalid("the form needs a program part, as in curl -F program=@model.onnx"));
            }
        };
        Ok(Upload { content, bytes: self.bytes, settings: self.settings.unwrap_or_default(), pins })
    }
}

pub fn form_error(error: multer::Error) -> Error {
    let mut cause = &error;
    // Our own reasons for ending the stream come back wrapped, once or twice.
    while let multer::Error::StreamReadFailed(inner) = cause {
        match (inner.downcast_ref::<Error>(), inner.downcast_ref()) {
            (Some(own), _) => return own.clone(),
            (None, Some(wrapped)) => cause = wrapped,
            (None, None) => break,
        }
    }
    Error::invalid(format!("the multipart form is malformed: {error}"))
}
