//! Owns the error that a client sees, whatever the transport.

use std::fmt;
use std::num::NonZeroU32;

use millrace_ir::ErrorKind;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Messages quote what the client sent, which can be of any size.
const MAX_MESSAGE_BYTES: usize = 16 << 10;

/// What kind of failure it was. Each code has one HTTP status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "schema", schema(as = ErrorCode))]
pub enum Code {
    InvalidRequest,
    ContextLengthExceeded,
    InvalidProgram,
    UnsupportedOperator,
    ExecutionFailed,
    Unauthenticated,
    Forbidden,
    NotFound,
    MethodNotAllowed,
    Conflict,
    TooLarge,
    Overloaded,
    Internal,
    Unavailable,
    DeadlineExceeded,
}

impl Code {
    pub fn status(self) -> u16 {
        match self {
            Self::InvalidRequest
            | Self::ContextLengthExceeded
            | Self::InvalidProgram
            | Self::UnsupportedOperator
            | Self::ExecutionFailed => 400,
            Self::Unauthenticated => 401,
            Self::Forbidden => 403,
            Self::NotFound => 404,
            Self::MethodNotAllowed => 405,
            Self::Conflict => 409,
            Self::TooLarge => 413,
            Self::Overloaded => 429,
            Self::Internal => 500,
            Self::Unavailable => 503,
            Self::DeadlineExceeded => 504,
        }
    }

    /// As clients see it.
    pub fn name(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().into()
    }

    pub fn error(self, message: impl Into<String>) -> Error {
        let mut message = message.into();
        if message.len() > MAX_MESSAGE_BYTES {
            message = format!("{}...", &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)]);
        }
        Error { message, code: self, field: None, retry_after_seconds: None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
pub struct Error {
    /// What is wrong, where, and what to do.
    #[serde(rename = "error")]
    pub message: String,
    pub code: Code,
    /// The field of the request that is at fault, if one is.
    #[serde(skip)]
    pub field: Option<Box<str>>,
    /// For a key that has reached a limit: when another try could succeed.
    #[serde(skip)]
    pub retry_after_seconds: Option<NonZeroU32>,
}

impl Error {
    pub fn invalid(message: impl Into<String>) -> Self {
        Code::InvalidRequest.error(message)
    }

    /// The server's own disk failed, which is neither the client's fault nor a bug.
    pub fn disk(error: std::io::Error) -> Self {
        Code::Unavailable.error(format!("the server could not use its data folder: {error}"))
    }

    pub fn is_key_limit(&self) -> bool {
        self.retry_after_seconds.is_some()
    }

    /// Says where the error happened, ahead of what it is.
    #[must_use]
    pub fn within(self, place: impl fmt::Display) -> Self {
        Self { message: self.code.error(format!("{place}: {}", self.message)).message, ..self }
    }

    /// Names the field at fault, ahead of what is wrong with it.
    #[must_use]
    pub fn in_field(self, field: impl fmt::Display) -> Self {
        let field = format!("{:.200}", field.to_string());
        Self { field: Some(field.as_str().into()), ..self.within(&field) }
    }

    pub fn panicked(during: &str) -> Self {
        Code::Internal.error(format!("a bug in millrace stopped {during}; the server's log has the details"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<millrace_ir::Error> for Error {
    fn from(error: millrace_ir::Error) -> Self {
        let code = match error.kind {
            ErrorKind::InvalidProgram => Code::InvalidProgram,
            ErrorKind::Unsupported => Code::UnsupportedOperator,
            ErrorKind::InvalidRequest => Code::InvalidRequest,
            ErrorKind::ExecutionFailed => Code::ExecutionFailed,
            ErrorKind::TooLarge => Code::TooLarge,
            ErrorKind::NoRoom => Code::Overloaded,
            // A run is cancelled only when its client has left or has already had its 504.
            ErrorKind::DeadlineExceeded | ErrorKind::Cancelled => Code::DeadlineExceeded,
            ErrorKind::Unavailable => Code::Unavailable,
            ErrorKind::Internal => Code::Internal,
        };
        code.error(error.message)
    }
}

impl From<millrace_store::Error> for Error {
    fn from(error: millrace_store::Error) -> Self {
        match error {
            millrace_store::Error::BlobGone(_) => Code::NotFound.error(format!("the version was deleted: {error}")),
            millrace_store::Error::NoSuchVersion(_) => Self::invalid(format!("weights: {error}")),
            millrace_store::Error::NumberPassed { .. } | millrace_store::Error::IsCalled(_) => {
                Code::Conflict.error(error.to_string())
            }
            millrace_store::Error::CalleeGone(_) => Code::InvalidProgram.error(error.to_string()),
            millrace_store::Error::HasTraffic(_) => {
                Code::Conflict.error(format!("{error}; first take it out with PUT /v1/models/NAME/traffic"))
            }
            _ => Code::Unavailable.error(format!("the store is unavailable: {error}")),
        }
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(_: tokio::task::JoinError) -> Self {
        Self::panicked("this request")
    }
}
