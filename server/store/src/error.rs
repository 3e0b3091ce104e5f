use std::borrow::Cow;
use std::collections::BTreeSet;
use std::time::Duration;

use crate::postgres::tunnel;
use crate::{Digest, Pin};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Location(String),
    #[error("its schema is at migration {0}, which is newer than this build of millrace; upgrade millrace")]
    SchemaTooNew(i64),
    #[error(
        "its schema needs migration {0}, which this role may not apply; start this build of `millrace serve` once as the \
         role that owns the tables, and grant this role SELECT, INSERT, UPDATE and DELETE on all of them"
    )]
    MayNotMigrate(i64),
    #[error("migrating its schema failed: {0}")]
    Migration(sqlx::migrate::MigrateError),
    /// sqlx would add a line of the database's own source.
    #[error("{}", .0.as_database_error().map_or_else(|| .0.to_string(), |it| it.message().into()))]
    Database(sqlx::Error),
    /// A later try may connect.
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Refused(String),
    #[error("no answer within {} s", .0.as_secs())]
    Timeout(Duration),
    /// The last poll failed, for this reason.
    #[error("{0}")]
    Down(String),
    #[error("there is no version {0}")]
    NoSuchVersion(u64),
    #[error("version {number} cannot be added: the model has reached {last}, and numbers are never reused")]
    NumberPassed { number: u64, last: u64 },
    #[error("traffic weights name version {0}")]
    HasTraffic(u64),
    /// By these, and perhaps by more.
    #[error("another version calls it")]
    IsCalled(BTreeSet<Pin>),
    #[error("the program calls {0}, which has been deleted")]
    CalleeGone(Pin),
    #[error("{0}")]
    Io(#[from] std::io::Error),
    /// Nothing refers to the blob any more, and it has been collected.
    #[error("{0} is no longer stored")]
    BlobGone(Digest),
    #[error("the stored bytes of {0} are damaged; upload them again, which repairs them")]
    BlobDamaged(Digest),
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        let message = error.as_database_error().map_or("", |error| error.message());
        match sqlstate(&error).as_deref() {
            Some(tunnel::UNREACHABLE) => Self::Unreachable(message.into()),
            Some(tunnel::REFUSED) => Self::Refused(message.into()),
            // sqlx always sends it, and nothing here depends on it.
            _ if message == "unsupported startup parameter: extra_float_digits" => {
                Self::Refused(format!("{message}; add it to ignore_startup_parameters in PgBouncer's configuration"))
            }
            _ => Self::Database(error),
        }
    }
}

pub(crate) fn sqlstate(error: &sqlx::Error) -> Option<Cow<'_, str>> {
    error.as_database_error()?.code()
}

impl Error {
    /// Whether Postgres could not be reached, or is starting or stopping, so that a later try may succeed.
    pub fn is_unreachable(&self) -> bool {
        const CANNOT_CONNECT_NOW: &str = "57P03";
        match self {
            Self::Timeout(_) | Self::Unreachable(_) => true,
            // A certificate that is refused comes as invalid data.
            Self::Database(sqlx::Error::Io(error)) => error.kind() != std::io::ErrorKind::InvalidData,
            Self::Database(sqlx::Error::Database(error)) => error.code().is_some_and(|code| code == CANNOT_CONNECT_NOW),
            _ => false,
        }
    }

    pub fn is_missing_database(&self) -> bool {
        const INVALID_CATALOG_NAME: &str = "3D000";
        matches!(self, Self::Database(error) if sqlstate(error).as_deref() == Some(INVALID_CATALOG_NAME))
    }

    pub(crate) fn is_foreign_key_violation(&self) -> bool {
        matches!(self, Self::Database(sqlx::Error::Database(error)) if error.is_foreign_key_violation())
    }

    pub(crate) fn is_unique_violation(&self) -> bool {
        matches!(self, Self::Database(sqlx::Error::Database(error)) if error.is_unique_violation())
    }
}
