//! The names of classes: a line of a file for each.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Files, Settings};
use crate::error::{Code, Result};
use crate::text::decode_text;

/// How the name of a file ends if it has labels though no setting says so.
const UNASSIGNED: &str = "labels.txt";
const MAX_BYTES: u64 = 8 << 20;

/// The text of a version's label files, by their names.
pub struct Labels(BTreeMap<String, Arc<str>>);

impl Labels {
    /// The lines for an output of `width` classes. With no `labels` setting, those of any file that has as many.
    pub fn of(&self, settings: &Settings, output: &str, width: usize) -> Arc<str> {
        let text = match settings.labels.is_empty() {
            true => {
                self.0.values().find(|text| text.trim_end().lines().count() == width).map(|it| it.trim_end().into())
            }
            false => settings.labels.get(output).and_then(|file| self.0.get(file)).cloned(),
        };
        text.unwrap_or_default()
    }

    pub(crate) async fn read(settings: &Settings, files: Files<'_>) -> Result<Self> {
        let unassigned =
            files.content.files.keys().filter(|name| settings.labels.is_empty() && name.ends_with(UNASSIGNED));
        let names: Vec<&String> = settings.labels.values().chain(unassigned).collect();
        let (mut texts, mut left) = (BTreeMap::new(), MAX_BYTES);
        for name in names {
            let blob = files.blob(name).map_err(|error| error.within("settings: labels"))?;
            if texts.contains_key(name) || (blob.size_bytes > left && settings.labels.is_empty()) {
                continue;
            }
            let too_large = || Code::TooLarge.error(format!("with {name:?}, the files of labels are over 8 MiB"));
            left = left.checked_sub(blob.size_bytes).ok_or_else(too_large)?;
            let bytes = files.read(blob).await?;
            let text = decode_text(&bytes).map_err(|error| error.within(format_args!("the labels in {name:?}")))?;
            texts.insert(name.clone(), text.into());
        }
        Ok(Self(texts))
    }
}
