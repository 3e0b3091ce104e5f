//! Keeps the files that a model names inside its folder.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

/// The real path of `name` in `folder`. Whoever made the model chose the name and any links, and what is read can be
/// downloaded from the server, so it must not lead to the user's other files.
///
/// Links that stay inside are followed, as in a Kubernetes volume. So are a Hugging Face snapshot's links to its blobs.
pub fn resolve_within(folder: &Path, name: impl AsRef<Path>) -> Result<PathBuf> {
    // The parent of a bare file name is empty.
    let folder = folder.join(".").canonicalize()?;
    let real = folder.join(name).canonicalize()?;
    ensure!(
        real.starts_with(&folder) || hub_blob_folders(&folder).any(|blobs| real.starts_with(blobs)),
        "it leads out of the model's folder, to {}; if that file belongs to the model, copy it in",
        real.display()
    );
    Ok(real)
}

/// For a folder in `REPOSITORY/snapshots/COMMIT`, the repository's blobs, and those that its whole cache shares.
fn hub_blob_folders(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let repositories = folder.ancestors().skip(1).filter(|it| it.ends_with("snapshots")).filter_map(Path::parent);
    repositories.flat_map(|repository| {
        let is_in_cache = repository.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"models--"));
        repository.ancestors().take(if is_in_cache { 2 } else { 1 }).map(|parent| parent.join("blobs"))
    })
}
