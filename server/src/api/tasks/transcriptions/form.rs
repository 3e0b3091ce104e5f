//! Reads a multipart form as a file and an object of fields.

use std::convert::Infallible;

use axum::extract::Request;
use axum::http::header::CONTENT_TYPE;
use bytes::Bytes;
use futures_util::{FutureExt, TryStreamExt, stream};
use millrace_engine::Engine;
use millrace_engine::error::{Error, Result};
use millrace_engine::memory::Decoded;
use multer::Multipart;
use serde_json::{Map, Value};

use super::{TranscriptionRequest, UNSUPPORTED};
use crate::api::extract::header;
use crate::api::tasks::body::{self, Body};
use crate::api::upload::form_error;
use crate::wire::Admit;

pub const FILE: &str = "file";
const EXAMPLE: &str = "as in curl -F model=NAME -F file=@talk.mp3";
const MAX_PARTS: usize = 256;
const MAX_TEXT_BYTES: usize = 1 << 20;
/// These are text even if they look like numbers.
const TEXTS: [&str; 4] = ["language", "model", "prompt", "response_format"];
const LIST: &str = "timestamp_granularities";

pub async fn read(engine: &Engine, request: Request) -> Result<Body<(Bytes, TranscriptionRequest)>> {
    let boundary = multer::parse_boundary(header(request.headers(), CONTENT_TYPE).unwrap_or_default());
    let boundary = boundary.map_err(|_| Error::invalid(format!("the body must be a multipart form, {EXAMPLE}")))?;
    let decode = move |sent: Bytes, admit: &mut Admit<'_>| {
        let freed = sent.len();
        let made = parse(sent, &boundary, admit).now_or_never().expect("all of the body is there")?;
        Ok(Decoded { made, freed })
    };
    body::read_as(engine, request, decode).await
}

async fn parse(sent: Bytes, boundary: &str, admit: &mut Admit<'_>) -> Result<(Bytes, TranscriptionRequest)> {
    // The parser makes one copy, and each part comes out as one slice of that.
    admit(sent.len())?;
    let mut parts = Multipart::new(stream::iter([Ok::<_, Infallible>(sent)]), boundary);
    let (mut file, mut object) = (None, Map::new());
    while let Some(part) = parts.next_field().await.map_err(form_error)? {
        if part.index() == MAX_PARTS {
            return Err(Error::invalid(format!("the form has over {MAX_PARTS} parts")));
        }
        // Clients spell a list's items as `name[]`, and an object's as `name[key]`.
        let name = format!("{:.100}", part.name().and_then(|name| name.split('[').next()).unwrap_or_default());
        let chunks: Vec<Bytes> = part.try_collect().await.map_err(form_error)?;
        let content = if let [whole] = &chunks[..] { whole.clone() } else { chunks.concat().into() };
        if name != FILE {
            add(&mut object, &name, &content, admit).map_err(|error| error.in_field(&name))?;
        } else if file.replace(content).is_some() {
            return Err(Error::invalid("the form has two; send one recording in each request").in_field(FILE));
        }
    }
    let file = file.ok_or_else(|| Error::invalid(format!("the form needs one, {EXAMPLE}")).in_field(FILE))?;
    UNSUPPORTED.iter().try_for_each(|field| field.check(&object))?;
    Ok((file, body::fields(&object)?))
}

/// Of a field that is given twice, the last counts.
fn add(object: &mut Map<String, Value>, name: &str, content: &[u8], admit: &mut Admit<'_>) -> Result<()> {
    if content.len() > MAX_TEXT_BYTES {
        return Err(Error::invalid(format!("it is over 1 MiB; the recording goes in the part {FILE}")));
    }
    admit(2 * content.len())?;
    let text = str::from_utf8(content)
        .map_err(|_| Error::invalid(format!("it is not UTF-8 text; the recording goes in the part {FILE}")))?;
    let value = match text {
        "" => return Ok(()),
        _ if TEXTS.contains(&name) => text.into(),
        "false" | "False" => false.into(),
        _ => (text.parse::<i64>().map(Value::from))
            .or_else(|_| text.parse::<f64>().map(Value::from))
            .unwrap_or_else(|_| text.into()),
    };
    match object.get_mut(name) {
        Some(Value::Array(list)) => list.push(value),
        _ => _ = object.insert(name.into(), if name == LIST { [value].into() } else { value }),
    }
    Ok(())
}
