//! Pictures and sounds in a request: one as the whole body, or any number as base64 in `inputs`.

use axum::extract::Request;
use axum::http::header::CONTENT_TYPE;
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use bytes::Bytes;
use millrace_engine::Engine;
use millrace_engine::error::{Error, Result};
use millrace_engine::memory::Decoded;
use millrace_tasks::Inputs;
use serde_json::Value;

use super::{FIELD, PredictRequest};
use crate::api::extract::header;
use crate::api::tasks::body::{self, Body};
use crate::api::tasks::embeddings::items;
use crate::wire::Admit;

const ADVICE: &str = "send the file itself as the whole body, as `curl --data-binary @FILE` does";

pub(super) struct Sent {
    /// Each with what errors call it.
    pub files: Vec<(String, Bytes)>,
    pub is_list: bool,
    /// Without its inputs.
    pub asked: PredictRequest,
}

pub(super) async fn read(engine: &Engine, request: Request) -> Result<Body<Sent>> {
    if header(request.headers(), CONTENT_TYPE).is_some_and(|kind| kind.starts_with("multipart/form-data")) {
        return Err(Error::invalid(format!("this route takes no form; {ADVICE}")));
    }
    body::read_as(engine, request, decode).await
}

fn decode(sent: Bytes, admit: &mut Admit<'_>) -> Result<Decoded<Sent>> {
    if sent.is_empty() || !millrace_formats::is_json(&sent) {
        let made = Sent { files: vec![("the body".into(), sent)], is_list: false, asked: PredictRequest::default() };
        return Ok(Decoded { made, freed: 0 });
    }
    let Decoded { made: mut object, freed } = body::parse_object(&sent, admit)?;
    let inputs = object.get_mut(FIELD).map(Value::take).unwrap_or_default();
    let (asked, is_list) = (body::fields(&object)?, inputs.is_array());
    Inputs::check_count(FIELD, items(&inputs).len())?;
    // The files take the place of the object's copy, and one of them may be unwrapped besides.
    let unwrapped = items(&inputs).iter().filter_map(Value::as_str).map(str::len).max().unwrap_or(0);
    admit(unwrapped)?;
    let file = |(index, item)| {
        let place = if is_list { format!("{FIELD}[{index}]") } else { FIELD.into() };
        from_base64(item).map_err(|error| error.in_field(&place)).map(|file| (place, file))
    };
    let files = items(&inputs).iter().enumerate().map(file).collect::<Result<_>>()?;
    Ok(Decoded { made: Sent { files, is_list, asked }, freed: freed + unwrapped + sent.len() })
}

/// It may be wrapped in lines, or be a data URL.
fn from_base64(item: &Value) -> Result<Bytes> {
    let text = item.as_str().ok_or_else(|| Error::invalid("it must be a file in base64, or a list of those"))?;
    let text = text.strip_prefix("data:").and_then(|url| url.split_once(";base64,")).map_or(text, |(_, data)| data);
    if text.contains("://") {
        return Err(Error::invalid(format!("it is a URL, and the server fetches none; {ADVICE}")));
    }
    let unwrapped = |_| STANDARD_PAD_INDIFFERENT.decode(text.replace(|it: char| it.is_ascii_whitespace(), ""));
    let file = STANDARD_PAD_INDIFFERENT.decode(text).or_else(unwrapped).map(Bytes::from);
    file.map_err(|_| Error::invalid(format!("the model takes a file, and this is not one in base64; {ADVICE}")))
}
