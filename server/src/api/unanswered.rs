//! Counts each inference request once in its version's metrics, however it ends.

use std::sync::Arc;
use std::time::Instant;

use millrace_engine::catalog::Version;
use millrace_engine::error::{Code, Error, Result};
use millrace_engine::trace::Span;

use super::reply::Parts;

/// nginx's status for a request whose client has left.
const CLIENT_LEFT: u16 = 499;

/// A request that has found its version. Dropping it counts the client as gone. Otherwise a version that hangs would
/// show no failure.
pub struct Unanswered {
    /// The engine replaces it if another version takes the request over.
    pub version: Arc<Version>,
    pub arrived: Instant,
    pub span: Span,
    is_counted: bool,
}

impl Unanswered {
    pub fn new(version: Arc<Version>, arrived: Instant) -> Self {
        Self { version, arrived, span: Span::current(), is_counted: false }
    }

    /// Counts a failure now, and an answer when it is sent or its client leaves.
    pub fn reply(mut self, outcome: Result<Parts>) -> Result<Parts> {
        let parts = outcome.inspect_err(|error| self.fail(error))?;
        self.is_counted = true;
        Ok(parts.counted(&self.version, self.arrived))
    }

    pub fn succeed(&mut self) {
        self.end(Some(200));
    }

    /// A key's limit says nothing of the version.
    pub fn fail(&mut self, error: &Error) {
        self.end((!error.is_key_limit()).then(|| error.code.status()));
    }

    fn end(&mut self, status: Option<u16>) {
        if !std::mem::replace(&mut self.is_counted, true) {
            self.span.record_stop(|| self.version.attributes());
            status.inspect(|&status| self.version.answered(status, self.arrived.elapsed()));
        }
    }
}

impl Drop for Unanswered {
    fn drop(&mut self) {
        self.end(Some(if std::thread::panicking() { Code::Internal.status() } else { CLIENT_LEFT }));
    }
}
