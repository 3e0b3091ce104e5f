//! Compressed bodies.

use std::io::{self, Read, Write};

use bytes::Bytes;
use flate2::Compression;
use flate2::bufread::{MultiGzDecoder, ZlibDecoder};
use flate2::write::{GzEncoder, ZlibEncoder};
use millrace_engine::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coding {
    Gzip,
    /// Wrapped as zlib, as HTTP means it.
    Deflate,
}

impl Coding {
    pub fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Deflate => "deflate",
        }
    }

    fn named(name: &str) -> Option<Self> {
        [Self::Gzip, Self::Deflate].into_iter().find(|coding| name.trim().eq_ignore_ascii_case(coding.name()))
    }

    pub fn from_content_encoding(header: &str) -> Result<Option<Self>> {
        if header.is_empty() || header.eq_ignore_ascii_case("identity") {
            return Ok(None);
        }
        let unknown = || Error::invalid(format!("Content-Encoding {header:?} is not supported; use gzip or deflate"));
        Self::named(header).map(Some).ok_or_else(unknown)
    }

    /// The coding that the client likes best, unless it likes none better.
    pub fn from_accept_encoding(header: &str) -> Option<Self> {
        let mut best = (0.0, None);
        for offer in header.split(',') {
            let (name, quality) = offer.split_once(';').unwrap_or((offer, "q=1"));
            let quality: f32 = quality.trim().strip_prefix("q=").and_then(|q| q.parse().ok()).unwrap_or(0.0);
            let coding = Self::named(name);
            if quality > best.0 && (coding.is_some() || name.trim() == "identity") {
                best = (quality, coding);
            }
        }
        best.1
    }

    /// Writes at most `limit` bytes, and says how many.
    pub fn expand(self, packed: &[u8], limit: u64, into: &mut impl Write) -> Result<u64> {
        let len = match self {
            Self::Gzip => io::copy(&mut MultiGzDecoder::new(packed).take(limit), into),
            Self::Deflate => io::copy(&mut ZlibDecoder::new(packed).take(limit), into),
        };
        len.map_err(|error| Error::invalid(format!("the body is not valid {}: {error}", self.name())))
    }

    /// The most memory that compressing takes: the encoder's tables, and a result that may be a little larger.
    pub fn bytes_to_compress(len: usize) -> usize {
        (384 << 10) + len + len / 8
    }

    /// At the fastest level: the cores are wanted for inference.
    pub fn compress(self, parts: &[Bytes]) -> Bytes {
        fn feed<W: Write>(mut encoder: W, parts: &[Bytes]) -> io::Result<W> {
            parts.iter().try_for_each(|part| encoder.write_all(part)).map(|()| encoder)
        }
        let packed = match self {
            Self::Gzip => feed(GzEncoder::new(Vec::new(), Compression::fast()), parts).and_then(GzEncoder::finish),
            Self::Deflate => {
                feed(ZlibEncoder::new(Vec::new(), Compression::fast()), parts).and_then(ZlibEncoder::finish)
            }
        };
        packed.expect("a Vec accepts every write").into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_client_s_preference_decides() {
        for (header, coding) in [
            ("", None),
            ("br, zstd", None),
            ("gzip, deflate, br", Some(Coding::Gzip)),
            ("gzip;q=0.5, DEFLATE", Some(Coding::Deflate)),
            ("gzip; q=0", None),
            ("identity, gzip;q=0.9", None),
        ] {
            assert_eq!(Coding::from_accept_encoding(header), coding, "{header}");
        }
    }
}
