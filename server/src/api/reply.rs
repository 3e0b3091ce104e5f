//! An answer on its way to the client. Its memory and its metrics last until its end.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::{Arc, Weak};
use std::time::Instant;

use axum::body::Body;
use bytes::Bytes;
use millrace_engine::catalog::Version;
use millrace_engine::keys::Permit;
use millrace_engine::memory::Charge;

/// A connection takes a part whole and asks for the next only when it has room. So with parts no larger than this, a
/// body ends about when its client has it.
const PART_BYTES: usize = 1 << 20;
/// Up to this, one copy costs less than a frame for each part.
const JOINED_BYTES: usize = 16 << 10;

/// The parts of an HTTP body, or of a gRPC message.
pub struct Parts {
    parts: VecDeque<Bytes>,
    /// The version that answered, and when the request came. A slow reader must not keep a deleted version alive.
    uncounted: Option<(Weak<Version>, Instant)>,
    permit: Option<Permit>,
}

impl Parts {
    pub fn new(mut parts: Vec<Bytes>) -> Self {
        parts.retain(|part| !part.is_empty());
        Self { parts: parts.into(), uncounted: None, permit: None }
    }

    /// Counts the answer in its version's metrics when it is sent, or its client leaves.
    pub fn counted(mut self, version: &Arc<Version>, arrived: Instant) -> Self {
        self.uncounted = Some((Arc::downgrade(version), arrived));
        self
    }

    /// Keeps a request among its key's concurrent ones until its reply is sent or dropped.
    pub fn hold(&mut self, permit: Option<Permit>) {
        self.permit = permit;
    }

    pub fn into_body(mut self) -> Body {
        if self.parts.len() == 1 && self.size_bytes() <= PART_BYTES {
            return self.next().unwrap_or_default().into();
        }
        Body::from_stream(futures_util::stream::iter(self.map(Ok::<_, Infallible>)))
    }

    pub fn size_bytes(&self) -> usize {
        self.parts.iter().map(Bytes::len).sum()
    }

    fn end(&mut self) {
        self.permit = None;
        if let Some((version, arrived)) = self.uncounted.take()
            && let Some(version) = version.upgrade()
        {
            version.answered(200, arrived.elapsed());
        }
    }
}

impl Iterator for Parts {
    type Item = Bytes;

    fn next(&mut self) -> Option<Bytes> {
        let first = self.parts.front_mut()?;
        let part = if first.len() > PART_BYTES { Some(first.split_to(PART_BYTES)) } else { self.parts.pop_front() };
        // Before the last part goes, so that a client which has its answer finds it counted.
        if self.parts.is_empty() {
            self.end();
        }
        part
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        self.end();
    }
}

pub fn joined_if_small(mut parts: Vec<Bytes>) -> Vec<Bytes> {
    if parts.len() > 1 && parts.iter().map(Bytes::len).sum::<usize>() <= JOINED_BYTES {
        parts[0] = parts.concat().into();
        parts.truncate(1);
    }
    parts
}

/// Part of a reply, which keeps its share of `charge` until it has been sent.
pub fn charged(part: Bytes, charge: &mut Charge) -> Bytes {
    Bytes::from_owner(Charged { _memory: charge.split(part.len()), part })
}

struct Charged {
    part: Bytes,
    _memory: Charge,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.part
    }
}
