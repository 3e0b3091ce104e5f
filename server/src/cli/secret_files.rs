//! Secrets from files, as Docker and Kubernetes hand them over: `MILLRACE_ADMIN_KEY_FILE` stands for `MILLRACE_ADMIN_KEY`.

use std::env;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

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
        let mut text = String::new();
        let read = File::open(&path).and_then(|file| file.take(MAX_BYTES).read_to_string(&mut text));
        let bytes = read.with_context(|| format!("cannot read {variable} {}", path.display()))?;
        // Editors add a byte-order mark and a line ending.
        let value = text.trim_start_matches('\u{feff}').trim();
        let is_one_line = !value.is_empty() && !value.contains(char::is_control) && (bytes as u64) < MAX_BYTES;
        ensure!(is_one_line, "{variable} {} must hold the secret, as one line of text", path.display());
        // SAFETY: no other thread can be reading the environment.
        unsafe { env::set_var(secret, value) };
    }
    Ok(())
}
