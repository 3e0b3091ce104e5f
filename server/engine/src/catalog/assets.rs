//! What a version needs to take text, pictures or sound: its tokeniser or preprocessor, and what its files and settings say
//! of its task.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use millrace_checkpoints::{
    CONFIG_FILE, DESCRIPTIONS, Description, MAX_FILE_BYTES, Medium, POOLING_MASK, Speech, Task, check_module_weights,
    is_config, is_described,
};
use millrace_generation::Vocabulary;
use millrace_ir::{Plan, heap};
use millrace_media::{
    ChatTemplate, Feeds, PixelFeed, TOKENIZER_FILE, Tokenizer, VOCABULARY_FILES, has_tokenizer, tokenizer_json,
};
use millrace_store::{Content, Store};
use parking_lot::Mutex;

use super::{Files, Settings, is_shown};
use crate::error::{Code, Error, Result};
use crate::host;
use crate::loading::{LocalBlobs, SingleFlight};
use crate::memory::{Charge, Evictable, Idle, Ledger};

const WHAT: &str = "the tokeniser";
/// Several times the largest in use, which has 262,144 tokens.
const MAX_TOKENIZER_BYTES: u64 = 128 << 20;

pub struct Assets {
    /// Or else why the version takes no text.
    tokenizer: Result<Tokenizer>,
    /// Or else why the version has none.
    pub task: Result<ServedTask>,
    /// It is held, since nobody should wait for it: either it can be evicted, or a request needs it.
    memory: Mutex<Charge>,
}

impl Assets {
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.as_ref().map_err(Error::clone)
    }

    pub fn size_bytes(&self) -> usize {
        self.memory.lock().bytes()
    }

    /// A vocabulary grows once, for the first request that has a grammar.
    pub fn charge_growth(&self, ledger: &Arc<Ledger>) {
        if let Ok(ServedTask { generating: Some(Generating { vocabulary, charged, .. }), .. }) = &self.task {
            let bytes = vocabulary.memory_bytes();
            self.memory.lock().absorb(ledger.record(bytes.saturating_sub(charged.fetch_max(bytes, Relaxed))));
        }
    }
}

pub struct ServedTask {
    pub description: Description,
    /// The longest input, with its special tokens.
    pub max_tokens: usize,
    /// For text. A model that generates is fed by the generator instead.
    pub feeds: Option<Feeds>,
    pub pixels: Option<PixelFeed>,
    pub generating: Option<Generating>,
    pub speech: Option<Arc<Speech>>,
}

pub struct Generating {
    pub vocabulary: Arc<Vocabulary>,
    /// Or else why the model takes no chat.
    pub template: Result<ChatTemplate>,
    /// How much of the vocabulary is charged.
    charged: AtomicUsize,
}

/// All that assets are made from.
pub(crate) struct Sources {
    pub content: Content,
    pub at_hand: LocalBlobs,
    pub settings: Settings,
    pub plan: Arc<Plan>,
}

/// Reads assets, and finds again those that somebody still holds.
pub(crate) struct AssetReader {
    pub store: Store,
    pub ledger: Arc<Ledger>,
    pub read: SingleFlight<Assets>,
}

impl AssetReader {
    pub async fn read(&self, sources: Sources) -> Result<Arc<Assets>> {
        if !is_described(|name| sources.content.files.contains_key(name)) {
            return Err(match Medium::of(&sources.plan.inputs) {
                Medium::Picture => PixelFeed::missing().into(),
                _ => no_tokenizer(),
            });
        }
        // A program's outputs also depend on what its calls are pinned to.
        let key = format!("{} {} {:?}", sources.content.digest(), sources.settings.to_stored(), sources.plan.outputs);
        self.read.get_or_make(key, read(self.store.clone(), self.ledger.clone(), sources)).await
    }
}

async fn read(store: Store, ledger: Arc<Ledger>, sources: Sources) -> Result<Assets> {
    let Sources { content, at_hand, settings, plan } = sources;
    let stored = Files { store: &store, content: &content, at_hand: &at_hand };
    let mut wanted = Vec::new();
    for (name, blob) in content.files.iter().filter(|(name, _)| is_description(name)) {
        let most = if is_vocabulary(name) { MAX_TOKENIZER_BYTES } else { MAX_FILE_BYTES as u64 };
        if blob.size_bytes > most {
            return Err(
                Code::InvalidProgram.error(format!("{name} has {} bytes, and the limit is {most}", blob.size_bytes))
            );
        }
        wanted.push((name, blob));
    }
    let program = Some(&content.program).filter(|program| program.size_bytes <= MAX_FILE_BYTES as u64);
    let bytes: usize = wanted.iter().map(|(_, blob)| blob.size_bytes as usize).sum();
    let reading = Tokenizer::READING_BYTES * bytes + program.map_or(0, |program| program.size_bytes as usize);
    let mut reading = ledger.take(reading, WHAT).await?;
    let mut files = millrace_media::Files::new();
    for (name, blob) in wanted {
        files.insert(name.clone(), stored.read(blob).await?);
    }
    if let Some(program) = program {
        let program = stored.read(program).await?;
        files.extend(is_config(&program, &files).then_some((CONFIG_FILE.into(), program)));
    }

    let parse = move || {
        let (parsed, kept) = heap::measure(|| {
            let weights = || check_module_weights(&files, |name| content.files.contains_key(name));
            let task = served_task(&files, &settings, &plan)
                .or_else(|error| weights().map_or_else(|cause| Err(cause.into()), |()| Err(error)));
            let is_lowercased = task.as_ref().is_ok_and(|task| task.description.is_lowercased);
            let tokenizer = match Medium::of(&plan.inputs) {
                Medium::Picture => Err(Error::invalid("the model takes pictures, and has no use for a tokeniser")),
                _ if has_tokenizer(|name| files.contains_key(name)) => Ok(Tokenizer::read(&files, is_lowercased)?),
                _ => return Err(no_tokenizer()),
            };
            let task = task.and_then(|task| {
                let generating = generating(&task.description, tokenizer.as_ref().ok(), &files, &settings)?;
                let speaks = tokenizer.as_ref().ok().filter(|_| task.description.task == Task::Transcribe);
                let speech = speaks.map(|tokenizer| Speech::read(&files, tokenizer)).transpose()?.map(Arc::new);
                Ok(ServedTask { generating, speech, ..task })
            });
            Ok::<_, Error>((tokenizer, task))
        });
        Ok((parsed?, kept))
    };
    let ((tokenizer, task), kept) = host::on_large_stack(parse).await?;
    reading.grow(kept.saturating_sub(reading.bytes()), WHAT).await?;
    Ok(Assets { tokenizer, task, memory: Mutex::new(reading.split(kept).held()) })
}

fn no_tokenizer() -> Error {
    Error::invalid(format!("it has no tokeniser; upload {TOKENIZER_FILE} with it"))
}

/// Whether a file may say something of the task or the tokeniser. Weights do not.
fn is_description(name: &str) -> bool {
    is_vocabulary(name) || DESCRIPTIONS.contains(&name) || name.rsplit('/').next() == Some(CONFIG_FILE)
}

fn is_vocabulary(name: &str) -> bool {
    name == TOKENIZER_FILE || VOCABULARY_FILES.contains(&name)
}

fn served_task(files: &millrace_media::Files, settings: &Settings, plan: &Plan) -> Result<ServedTask> {
    let medium = Medium::of(&plan.inputs);
    let description = Description::read(files, settings.choices(), medium, &plan.outputs)?;
    let unknown = || {
        Error::invalid(format!(
            "its files do not say what it does with {}; choose with the setting task",
            medium.plural()
        ))
    };
    let description = description.ok_or_else(unknown)?;
    // What a task gives away of an output must not get round the setting that hides it.
    let is_listed = |name: &String| settings.outputs.is_empty() || settings.outputs.contains(name);
    let hides_none = plan.outputs.iter().all(|output| is_listed(&output.name) || !is_shown(&output.name));
    if !(hides_none || settings.task.is_some() || description.outputs.iter().all(is_listed)) {
        return Err(Error::invalid(
            "the setting outputs hides what its task reads; to allow that, choose the task too",
        ));
    }
    if !medium.is_text() && (settings.truncate || settings.max_input_tokens.is_some()) {
        let takes = medium.plural();
        return Err(Error::invalid(format!(
            "settings: truncate and max_input_tokens are for text, and the model takes {takes}"
        )));
    }
    let is_fed_tokens = medium.is_text() && description.task != Task::Generate;
    let feeds = is_fed_tokens.then(|| Feeds::of(&plan.inputs, POOLING_MASK)).transpose()?;
    let pixels = (medium == Medium::Picture).then(|| PixelFeed::of(&plan.inputs, files)).transpose()?;
    let fixed_length = feeds.as_ref().and_then(|feeds| feeds.fixed_length);
    let longest = description.positions.into_iter().chain(fixed_length).min().unwrap_or(usize::MAX);
    let max_tokens = settings.max_input_tokens.map_or(description.max_tokens.min(longest), |most| most as usize);
    if max_tokens > longest {
        return Err(Error::invalid(format!(
            "settings: max_input_tokens is {max_tokens}, but the model takes {longest}"
        )));
    }
    Ok(ServedTask { description, max_tokens, feeds, pixels, generating: None, speech: None })
}

fn generating(
    description: &Description,
    tokenizer: Option<&Tokenizer>,
    files: &millrace_media::Files,
    settings: &Settings,
) -> Result<Option<Generating>> {
    let (task, chosen) = (description.task, settings.chat_template.as_deref());
    if task != Task::Generate {
        let misplaced =
            || Error::invalid(format!("settings: chat_template is for the task generate, and the model's is {task}"));
        return chosen.map_or(Ok(None), |_| Err(misplaced()));
    }
    let template = match ChatTemplate::from_files(files, chosen) {
        Err(error) if chosen.is_some() => return Err(Error::from(error).within("settings")),
        read => read.map_err(Error::from).and_then(|template| {
            let advice = "send its text to /v1/completions, or give it the setting chat_template";
            template.ok_or_else(|| Error::invalid(format!("the model has no chat template; {advice}")))
        }),
    };
    let end_tokens =
        Vec::from_iter(description.generation.end_tokens.iter().copied().chain(tokenizer.and_then(Tokenizer::end)));
    let vocabulary = Arc::new(Vocabulary::new(&tokenizer_json(files, false)?, description.logits, &end_tokens)?);
    Ok(Some(Generating { charged: vocabulary.memory_bytes().into(), vocabulary, template }))
}

/// A version's hold on its assets, which it gives up when they are idle and room is short.
#[derive(Default)]
pub(super) struct KeptAssets(Mutex<Option<(Arc<Assets>, Instant)>>);

impl KeptAssets {
    pub fn get(&self) -> Option<Arc<Assets>> {
        let mut kept = self.0.lock();
        let (assets, last_used) = kept.as_mut()?;
        *last_used = Instant::now();
        Some(assets.clone())
    }

    pub fn keep(&self, assets: Arc<Assets>) {
        *self.0.lock() = Some((assets, Instant::now()));
    }
}

impl Evictable for KeptAssets {
    fn idle(&self) -> Option<Idle> {
        let kept = self.0.lock();
        let (_, last_used) = kept.as_ref().filter(|(assets, _)| Arc::strong_count(assets) == 1)?;
        Some(Idle::Model { last_used: *last_used })
    }

    fn evict(&self) {
        // Bound to a name so that they are freed after the lock is.
        let _evicted = self.0.lock().take();
    }
}
