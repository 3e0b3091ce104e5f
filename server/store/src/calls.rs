//! Which versions a version calls. All of this runs under the catalog's lock, which orders uploads and deletions.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::RangeInclusive;

use sqlx::AnyConnection;

use crate::{Error, Result};

/// How many callers a refused deletion names.
const MOST_CALLERS: i64 = 100;

/// One version of one model.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Pin {
    pub model: String,
    pub version: u64,
}

impl fmt::Display for Pin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "model {:?} version {}", self.model, self.version)
    }
}

fn pins(rows: Vec<(String, i64)>) -> BTreeSet<Pin> {
    rows.into_iter().map(|(model, version)| Pin { model, version: version as u64 }).collect()
}

/// From `NAME:VERSION` with spaces between, which no model's name has.
pub(crate) fn parse(text: &str) -> BTreeSet<Pin> {
    let pin = |(model, version): (&str, &str)| Some(Pin { model: model.into(), version: version.parse().ok()? });
    text.split(' ').filter_map(|pair| pin(pair.rsplit_once(':')?)).collect()
}

pub(crate) async fn callees(connection: &mut AnyConnection, model: &str, version: i64) -> Result<BTreeSet<Pin>> {
    let select = sqlx::query_as("SELECT callee, callee_version FROM calls WHERE model = $1 AND version = $2");
    Ok(pins(select.bind(model).bind(version).fetch_all(connection).await?))
}

pub(crate) async fn insert(connection: &mut AnyConnection, model: &str, version: i64, callee: &Pin) -> Result<()> {
    let insert = sqlx::query("INSERT INTO calls (model, version, callee, callee_version) VALUES ($1, $2, $3, $4)");
    let insert = insert.bind(model).bind(version).bind(&callee.model).bind(callee.version as i64);
    match insert.execute(connection).await.map_err(Error::from) {
        Err(error) if error.is_foreign_key_violation() => Err(Error::CalleeGone(callee.clone())),
        outcome => outcome.map(drop),
    }
}

/// The foreign key would refuse these versions' deletion too, but would not say who calls them.
pub(crate) async fn check_not_called(
    connection: &mut AnyConnection,
    model: &str,
    versions: &RangeInclusive<i64>,
) -> Result<()> {
    let select = sqlx::query_as(
        "SELECT DISTINCT model, version FROM calls WHERE callee = $1 AND callee_version BETWEEN $2 AND $3
         ORDER BY model, version LIMIT $4",
    );
    let select = select.bind(model).bind(versions.start()).bind(versions.end()).bind(MOST_CALLERS);
    let callers = pins(select.fetch_all(connection).await?);
    if callers.is_empty() { Ok(()) } else { Err(Error::IsCalled(callers)) }
}
