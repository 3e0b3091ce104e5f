//! The names of classes: a line of a file for each.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Files, Settings};
use crate::error::{Code, Result};
use crate::memory::{Charge, Ledger};
use crate::text::decode_text;

/// How the name of a file ends if it has labels though no setting says so.
const UNASSIGNED: &str = "labels.txt";
const MAX_BYTES: u64 = 8 << 20;

/// The text of a version's label files.
pub struct Labels {
    by_file: BTreeMap<String, Arc<str>>,
    _memory: Charge,
}

impl Labels {
    /// The lines for an output of `width` classes. With no `labels` setting, those of any file that has as many.
    pub fn of(&self, settings: &Settings, output: &str, width: usize) -> Arc<str> {
        let text = match settings.labels.is_empty() {
            true => self.by_file.values().find(|text| text.lines().count() == width),
            false => settings.labels.get(output).and_then(|file| self.by_file.get(file)),
        };
        text.cloned().unwrap_or_default()
    }

    pub(crate) async fn read(settings: &Settings, files: Files<'_>, ledger: &Arc<Ledger>) -> Result<Self> {
        let unassigned =
            files.content.files.keys().filter(|name| settings.labels.is_empty() && name.ends_with(UNASSIGNED));
        let names: Vec<&String> = settings.labels.values().chain(unassigned).collect();
        let (mut texts, mut left, mut memory) = (BTreeMap::new(), MAX_BYTES, ledger.nothing());
        for name in names {
            let blob = files.blob(name).map_err(|error| error.within("settings: labels"))?;
            if texts.contains_key(name) || (blob.size_bytes > left && settings.labels.is_empty()) {
                continue;
            }
            let too_large = || Code::TooLarge.error(format!("with {name:?}, the files of labels are over 8 MiB"));
            left = left.checked_sub(blob.size_bytes).ok_or_else(too_large)?;
            // The bytes, and twice their text, which is up to half as long again.
            let mut reading = ledger.take(4 * blob.size_bytes as usize, "the labels").await?;
            let bytes = files.read(blob).await?;
            let text = decode_text(&bytes).map_err(|error| error.within(format_args!("the labels in {name:?}")))?;
            let text = if settings.labels.is_empty() { text.trim_end() } else { &text };
            memory.absorb(reading.split(text.len()));
            texts.insert(name.clone(), text.into());
        }
        Ok(Self { by_file: texts, _memory: memory.held() })
    }
}
