//! Secrets from files, as Docker and Kubernetes hand them over: `MILLRACE_ADMIN_KEY_FILE` stands for `MILLRACE_ADMIN_KEY`.

use std::env;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::wire::decode_text;

const SECRETS: [&str; 4] = ["MILLRACE_ADMIN_KEY", "MILLRACE_CLUSTER_SECRET", "MILLRACE_DATABASE_URL", "MILLRACE_KEY"];
const MAX_BYTES: u64 = 64 << 10;

/// Sets each secret's variable from its file.
///
/// # Safety
///
/// The process must have no other thread.
pub unsafe fn load() -> Result<()> {
    let given = |name: &str| env::var_os(name).filter(|value| !value.is_empty());
    for secret in SECRETS {
        let variable = format!("{secret}_FILE");
        let Some(path) = given(&variable).map(PathBuf::from) else { continue };
        ensure!(given(secret).is_none(), "both {secret} and {variable} are set; keep one");
        let value = File::open(&path).map_err(Into::into).and_then(read);
        let value = value.with_context(|| format!("cannot read {variable} {}", path.display()))?;
        ensure!(!value.is_empty(), "{variable} {} is empty; it must hold the secret, on one line", path.display());
        // SAFETY: no other thread can be reading the environment.
        unsafe { env::set_var(secret, value) };
    }
    Ok(())
}

/// The file's one line, or nothing. Errors never quote it.
pub fn read(file: File) -> Result<String> {
    let mut bytes = Vec::new();
    file.take(MAX_BYTES).read_to_end(&mut bytes)?;
    ensure!((bytes.len() as u64) < MAX_BYTES, "it is too long for a secret, which is one line of text");
    let line = decode_text(&bytes)?.trim().to_owned();
    ensure!(!line.contains(char::is_control), "it must hold the secret, as one line of text");
    Ok(line)
}
