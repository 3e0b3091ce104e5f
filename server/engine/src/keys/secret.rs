//! The text of a key, and its hash.

use anyhow::ensure;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::error::{Code, Result};

/// Lets secret scanners recognise a key.
const PREFIX: &str = "mrk_";
const ID_BYTES: usize = 8;
const MIN_ADMIN_KEY_LEN: usize = 16;

pub struct Hash(pub(super) Vec<u8>);

impl Hash {
    pub fn of(key: &str) -> Self {
        Self(Sha256::digest(key).to_vec())
    }

    /// Takes as long wherever they differ.
    pub fn equals(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

/// The key from the command line, which is never stored.
pub struct AdminKey(pub(super) Hash);

impl AdminKey {
    pub fn new(key: &str) -> anyhow::Result<Self> {
        ensure!(
            key.len() >= MIN_ADMIN_KEY_LEN && key.bytes().all(|byte| byte.is_ascii_graphic()),
            "use at least {MIN_ADMIN_KEY_LEN} ASCII characters and no spaces; `openssl rand -hex 32` makes a good one"
        );
        Ok(Self(Hash::of(key)))
    }
}

/// A new id, and a key: `mrk_ID_SECRET`. The id is no secret, and finds the hash to compare with.
pub fn generate() -> Result<(String, String)> {
    let id = random_hex::<ID_BYTES>()?;
    let key = format!("{PREFIX}{id}_{}", random_hex::<32>()?);
    Ok((id, key))
}

pub fn id_of(key: &str) -> Option<&str> {
    Some(key.strip_prefix(PREFIX)?.split_once('_')?.0)
}

pub fn is_id(text: &str) -> bool {
    text.len() == 2 * ID_BYTES && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn random_hex<const BYTES: usize>() -> Result<String> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).map_err(|error| Code::Unavailable.error(format!("no random numbers: {error}")))?;
    Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}
