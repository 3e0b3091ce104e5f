//! What a request says of its sequence.

use std::fmt;

use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::error::{Error, Result};

const MAX_ID_BYTES: usize = 256;

/// The number 1 and the text "1" are different sequences.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(untagged)]
pub enum SequenceId {
    Number(u64),
    Text(String),
}

impl fmt::Display for SequenceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "sequence {number}"),
            Self::Text(text) => write!(f, "sequence {text:?}"),
        }
    }
}

/// Where a request stands in its sequence.
#[derive(Clone)]
pub struct SequenceStep {
    pub(super) id: SequenceId,
    pub(super) starts: bool,
    pub(super) ends: bool,
}

impl SequenceStep {
    /// None for the ids 0 and "", which mean no sequence.
    pub fn new(id: SequenceId, starts: bool, ends: bool) -> Result<Option<Self>> {
        match &id {
            SequenceId::Number(0) => Ok(None),
            SequenceId::Text(text) if text.is_empty() => Ok(None),
            SequenceId::Text(text) if text.len() > MAX_ID_BYTES => {
                Err(Error::invalid(format!("sequence_id is longer than {MAX_ID_BYTES} bytes")))
            }
            _ => Ok(Some(Self { id, starts, ends })),
        }
    }
}

// Derived, this would first copy whatever was sent, of any size, into a tree.
impl<'de> Deserialize<'de> for SequenceId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NumberOrText)
    }
}

struct NumberOrText;

impl Visitor<'_> for NumberOrText {
    type Value = SequenceId;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a whole number from 0, or a string")
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<SequenceId, E> {
        Ok(SequenceId::Number(number))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<SequenceId, E> {
        Ok(SequenceId::Text(text.into()))
    }
}
