//! Models that are named on the command line: files, checkpoints, Triton's repositories and the Hugging Face Hub.

mod checkpoint;
mod descriptions;
mod hub;
mod hub_cache;
mod links;
mod order;
mod repository;
mod served_file;
mod start;

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use millrace_checkpoints::CONFIG_FILE;
use millrace_engine::catalog::{Settings, check_file_name, check_model_name};
use millrace_engine::deploy::Upload;
use millrace_engine::host;
use millrace_engine::keys::Caller;
use millrace_engine::loading::LocalBlobs;
use millrace_store::{Blob, Content};

pub use self::checkpoint::checkpoint_lacks;
use self::hub::HubFile;
pub use self::links::resolve_within;
pub use self::order::callees_first;
pub use self::repository::{Destination, ModelFolder, Stored, StoredModel};
pub use self::start::{DataFolder, store_all};

/// Told of what is passed over or may surprise.
pub type Warn<'a> = &'a dyn Fn(String);

/// Whoever starts the server may use every model.
fn operator() -> Arc<Caller> {
    Caller::unlimited("the command line")
}

/// `[NAME=]PATH`.
#[derive(Clone, Debug)]
pub enum ModelPath {
    File { name: String, path: PathBuf },
    Folder { name: Option<String>, path: PathBuf },
    Hub { name: String, file: HubFile },
}

/// A model that a path holds.
pub enum Found {
    File(Source),
    Folder(ModelFolder),
}

/// A program on this machine.
pub struct Source {
    pub name: String,
    pub program: PathBuf,
    folders: descriptions::Folders,
}

impl Found {
    pub fn name(&self) -> &str {
        match self {
            Self::File(file) => &file.name,
            Self::Folder(model) => &model.name,
        }
    }

    /// Whether it has something to serve, even if every ensemble is skipped.
    pub fn stands_alone(&self) -> bool {
        match self {
            Self::File(_) => true,
            Self::Folder(model) => model.has_versions() && !model.is_ensemble(),
        }
    }
}

impl ModelPath {
    pub fn parse(argument: &str) -> Result<Self> {
        let (name, path) = match argument.split_once('=') {
            Some((name, path)) if !name.contains('/') => (Some(name.to_owned()), path),
            _ => (None, argument),
        };
        let checked = |name: Option<String>| {
            let name = name.unwrap_or_else(|| Path::new(path).file_stem().unwrap_or_default().to_string_lossy().into());
            check_model_name(&name).map(|()| name).map_err(|it| anyhow::anyhow!("{it}; choose one with NAME=PATH"))
        };
        if let Some(rest) = path.strip_prefix("hf://") {
            let file = HubFile::parse(rest)?;
            return Ok(Self::Hub { name: checked(name.or_else(|| file.name()))?, file });
        }
        ensure!(
            !path.starts_with("http://") && !path.starts_with("https://"),
            "download it, or use hf://OWNER/REPO/FILE"
        );
        if checkpoint::is_folder(Path::new(path)) {
            // A path such as `.` does not say what the folder is called.
            let folder =
                if Path::new(path).file_name().is_some() { path.into() } else { Path::new(path).canonicalize()? };
            let name = name.or_else(|| Some(folder.file_name()?.to_string_lossy().into()));
            return Ok(Self::File { name: checked(name)?, path: Path::new(path).join(CONFIG_FILE) });
        }
        if Path::new(path).is_dir() {
            return Ok(Self::Folder { name: name.map(|name| checked(Some(name))).transpose()?, path: path.into() });
        }
        Ok(Self::File { name: checked(name)?, path: path.into() })
    }

    /// By name. Downloads go to `spare_cache` if the user's own cache cannot be made.
    pub async fn sources(&self, spare_cache: Option<&Path>, warn: Warn<'_>) -> Result<Vec<Found>> {
        let (name, (program, folders)) = match self {
            Self::Folder { name, path } => {
                let mut models = repository::read(path, name.as_deref(), warn);
                if path.join(CONFIG_FILE).exists() && !repository::is_triton(path) {
                    models = models.context(format!("as a checkpoint, {}; as a repository", checkpoint::NO_WEIGHTS));
                }
                return Ok(models?.into_iter().map(Found::Folder).collect());
            }
            Self::File { path, .. } if matches!(path.try_exists(), Ok(false)) => return Err(no_such_file(path)),
            Self::File { name, path } => (name, (path.clone(), Some(descriptions::folders_of(path)))),
            Self::Hub { name, file } => (name, file.download(spare_cache, warn).await?),
        };
        Ok(vec![Found::File(Source { name: name.clone(), program, folders })])
    }
}

fn no_such_file(path: &Path) -> anyhow::Error {
    let is_like_a_repository = path.is_relative() && path.iter().count() == 2 && !path.starts_with(".");
    let hub = format!(", or for the Hugging Face Hub write hf://{}", path.display());
    let whole = std::path::absolute(path).unwrap_or_else(|_| path.into());
    let (whole, hub) = (whole.display(), if is_like_a_repository { &hub } else { "" });
    anyhow::anyhow!("No such file or directory as {whole}; check the path{hub}")
}

impl fmt::Display for ModelPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File { path, .. } if path.ends_with(CONFIG_FILE) => {
                path.parent().filter(|folder| checkpoint::is_folder(folder)).unwrap_or(path).display().fmt(f)
            }
            Self::File { path, .. } | Self::Folder { path, .. } => path.display().fmt(f),
            Self::Hub { file, .. } => file.fmt(f),
        }
    }
}

impl Source {
    /// The program and its files, mapped. Also gives an ONNX file's content without its descriptions, if it has any.
    pub async fn read(&self, warn: Warn<'_>) -> Result<(Upload, Option<Content>)> {
        let (path, folders) = (self.program.clone(), self.folders.clone().unwrap_or_default());
        let read_all = move || {
            let (bare, bytes) = read(&path)?;
            let has_descriptions = descriptions::takes_tokens_or_pixels(&bytes[&bare.program.digest]);
            anyhow::Ok((bare, bytes, descriptions::read(if has_descriptions { &folders } else { &[] })))
        };
        let (bare, mut bytes, descriptions) = host::on_large_stack(move || Ok(read_all())).await??;
        // An ONNX file is whole without them.
        let descriptions =
            descriptions.inspect_err(|error| warn(format!("going without the tokeniser or preprocessor: {error:#}")));
        let mut content = bare.clone();
        for (name, file) in descriptions.unwrap_or_default() {
            let blob = Blob::of(&file);
            bytes.insert(blob.digest.clone(), file);
            content.files.entry(name).or_insert(blob);
        }
        let bare = (bare != content).then_some(bare);
        Ok((Upload { content, bytes, settings: Settings::default(), pins: None }, bare))
    }
}

fn read(path: &Path) -> Result<(Content, LocalBlobs)> {
    let mut bytes = LocalBlobs::new();
    let mut keep = |mapped: Bytes| {
        let blob = Blob::of(&mapped);
        bytes.insert(blob.digest.clone(), mapped);
        blob
    };
    let program = map(path)?;
    let mut files = BTreeMap::new();
    for (name, file) in checkpoint::files_beside(path, &program)?.unwrap_or_default() {
        files.insert(name, keep(file));
    }
    let folder = path.parent().unwrap_or(path);
    for name in millrace_formats::operator_files(&program, &|name| folder.join(name).symlink_metadata().is_ok()) {
        check_file_name(&name)?;
        files.extend(checkpoint::read_within(folder, &name)?.map(|file| (name, keep(file))));
    }
    for name in external_files(&program)? {
        let file = resolve_within(folder, &name).and_then(|real| map(&real));
        let file = file.with_context(|| format!("its external data {}", folder.join(&name).display()))?;
        files.insert(name, keep(file));
    }
    Ok((Content { program: keep(program), files }, bytes))
}

/// It needs a large stack.
fn external_files(program: &Bytes) -> Result<Vec<String>> {
    let names = millrace_formats::external_files(program)?;
    names.iter().try_for_each(|name| check_file_name(name))?;
    Ok(names)
}

fn map(path: &Path) -> Result<Bytes> {
    // Asked before opening, which would wait for ever on a pipe.
    ensure!(path.metadata()?.is_file(), "it is not a file");
    Ok(host::map_file(&File::open(path)?)?)
}
