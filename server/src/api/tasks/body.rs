//! The bodies of the routes for tasks, read and written within the memory limit.

use std::fmt::Display;
use std::io::{self, Write};

use axum::extract::Request;
use axum::http::header::CONTENT_ENCODING;
use bytes::Bytes;
use millrace_engine::Engine;
use millrace_engine::error::{Error, Result};
use millrace_engine::memory::{Charge, Decoded, InputCharge, Kind};
use millrace_tasks::Answered;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::api::body::{INLINE_BYTES, Received};
use crate::api::extract::header;
use crate::wire::{Admit, Coding, admit_text, decode_json, parsed_bytes};

/// A request's fields, with their memory.
pub struct Body<T> {
    pub fields: T,
    _memory: Charge,
    _share: InputCharge,
}

/// A field that other servers take, and that would change the answer. Any but its `harmless` value is refused.
pub struct Unsupported {
    pub name: &'static str,
    pub harmless: &'static str,
}

impl Unsupported {
    pub const fn new(name: &'static str) -> Self {
        Self { name, harmless: "null" }
    }

    pub const fn unless(name: &'static str, harmless: &'static str) -> Self {
        Self { name, harmless }
    }

    pub fn check(&self, object: &Map<String, Value>) -> Result<()> {
        let harmless = || self.harmless.parse::<Value>().expect("it is JSON");
        let is_harmless = |value: &Value| *value == harmless() || value.as_f64().is_some_and(|it| harmless() == it);
        match object.get(self.name) {
            Some(value) if !is_harmless(value) => {
                Err(Error::invalid("it is not supported, and would change the answer; leave it out")
                    .in_field(self.name))
            }
            _ => Ok(()),
        }
    }
}

/// Reads an object, whatever its Content-Type. A field that is null is absent, and one that is unknown is ignored.
pub async fn read<T: DeserializeOwned + Send + 'static>(
    engine: &Engine,
    request: Request,
    unsupported: &'static [Unsupported],
) -> Result<Body<T>> {
    read_with(engine, request, unsupported, fields).await
}

/// For a body that is read as several structs, whose errors would not name their fields if they were flattened.
pub async fn read_with<T: Send + 'static>(
    engine: &Engine,
    request: Request,
    unsupported: &'static [Unsupported],
    parse: fn(&Map<String, Value>) -> Result<T>,
) -> Result<Body<T>> {
    let decode = move |body: Bytes, admit: &mut Admit<'_>| {
        let Decoded { made: object, freed } = parse_object(&body, admit)?;
        unsupported.iter().try_for_each(|field| field.check(&object))?;
        Ok(Decoded { made: parse(&object)?, freed })
    };
    read_as(engine, request, decode).await
}

/// Reads a body of any form. `decode` may be called again, if it asks for more memory than is free.
pub async fn read_as<T: Send + 'static>(
    engine: &Engine,
    request: Request,
    decode: impl Fn(Bytes, &mut Admit<'_>) -> Result<Decoded<T>> + Send + 'static,
) -> Result<Body<T>> {
    let (head, body) = request.into_parts();
    let coding = Coding::from_content_encoding(header(&head.headers, CONTENT_ENCODING).unwrap_or_default())?;
    let received = Received::read(engine, body, coding, 0).await?;
    let is_heavy = received.body.received() > INLINE_BYTES;
    let (fields, mut share) = received.decode(is_heavy, decode).await?;
    let mut memory = share.hand_over();
    // It is held while the request waits for room for its runs.
    memory.set_kind(Kind::Waiting);
    Ok(Body { fields, _memory: memory, _share: share })
}

/// Gives the fields that are not null. It also admits a copy of them, for the caller to make.
pub fn parse_object(body: &[u8], admit: &mut Admit<'_>) -> Result<Decoded<Map<String, Value>>> {
    admit_text(body, admit)?;
    let text = decode_json(body).map_err(|error| error.within("the body"))?;
    // All is held twice, as it is parsed and as the fields have it.
    let once = parsed_bytes(&text);
    admit(2 * once)?;
    let mut object: Map<_, _> =
        serde_json::from_str(&text).map_err(|error| Error::invalid(format!("the body: {error}")))?;
    object.retain(|_, value| !value.is_null());
    // The texts will be copied once more, as the body was.
    Ok(Decoded { made: object, freed: once })
}

pub fn fields<T: DeserializeOwned>(object: &Map<String, Value>) -> Result<T> {
    serde_path_to_error::deserialize(object).map_err(|error| match error.path().iter().next() {
        Some(_) => Error::invalid(error.inner().to_string()).in_field(error.path()),
        None => Error::invalid(format!("the body: {}; /docs shows each route's fields", error.inner())),
    })
}

/// The JSON of an answer, and its memory.
pub async fn write<T: Serialize + Send + 'static>(answered: Answered<T>) -> Result<(Bytes, Charge)> {
    let count = |value: &T, counter: &mut Counter| Ok(serde_json::to_writer(counter, value)?);
    write_with(answered, count, |value, json| Ok(serde_json::to_writer(json, value)?)).await
}

pub async fn write_text<T: Display + Send + 'static>(answered: Answered<T>) -> Result<(Bytes, Charge)> {
    write_with(answered, |value, counter| write!(counter, "{value}"), |value, text| write!(text, "{value}")).await
}

/// It is measured first, so that it is charged before it is made.
async fn write_with<T: Send + 'static>(
    Answered { value, mut charge, .. }: Answered<T>,
    count: fn(&T, &mut Counter) -> io::Result<()>,
    write: fn(&T, &mut Vec<u8>) -> io::Result<()>,
) -> Result<(Bytes, Charge)> {
    // A number takes several times its bytes as text.
    let (len, value) = unless_light(charge.bytes() > INLINE_BYTES / 8, move || {
        let mut counter = Counter(0);
        count(&value, &mut counter).expect("a reply is plain data");
        (counter.0, value)
    })
    .await?;
    charge.grow(len, "the reply").await?;
    let written = unless_light(len > INLINE_BYTES, move || {
        let mut written = Vec::with_capacity(len);
        write(&value, &mut written).expect("a reply is plain data");
        written
    })
    .await?;
    charge.set_kind(Kind::InFlight);
    Ok((written.into(), charge))
}

async fn unless_light<T: Send + 'static>(is_heavy: bool, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    Ok(if is_heavy { tokio::task::spawn_blocking(work).await? } else { work() })
}

struct Counter(usize);

impl Write for Counter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
