//! What a speech model's files say of the sound that it takes, of its special tokens, and of how it decodes.

mod features;
mod languages;

use std::collections::BTreeMap;

use millrace_ir::Result;
use millrace_media::Tokenizer;

pub(crate) use self::features::{FRAMES_A_POSITION, Features};
use self::languages::language_code;
pub use self::languages::language_name;
use crate::config::Config;
use crate::generation::{GENERATION_FILE, GenerationConfig};
use crate::{CONFIG_FILE, Files};

/// A vocabulary of this size has more than English, if no file says.
const MULTILINGUAL_VOCABULARY: usize = 51865;
/// Special tokens follow the end token, and fewer than so many come before the timestamps.
const MAX_SPECIAL_TOKENS: u32 = 1024;
/// As in the pipeline of `transformers`, if no file gives a length.
const DEFAULT_REPLY_TOKENS: usize = 256;
/// Each would change how one window follows from another.
const LONG_FORM_OPTIONS: [&str; 5] = [
    "compression_ratio_threshold",
    "condition_on_prev_tokens",
    "force_unique_generate_call",
    "logprob_threshold",
    "no_speech_threshold",
];

#[derive(Debug)]
pub struct Speech {
    pub sample_rate: u32,
    /// What the encoder takes at once.
    pub window_samples: usize,
    /// From one frame of features to the next.
    pub hop_samples: usize,
    /// From one timestamp to the next, and from one of the encoder's positions to the next.
    pub timestamp_samples: usize,
    /// Of a prompt and its reply together.
    pub max_tokens: usize,
    /// The length of a row of logits.
    pub logits: usize,
    /// `<|startoftranscript|>`.
    pub start: u32,
    /// `<|endoftext|>`. The ids below it are text.
    pub end: u32,
    /// `<|startofprev|>`.
    pub previous: Option<u32>,
    /// The ids above it are timestamps.
    pub no_timestamps: u32,
    /// A model that knows only English has no tasks and no languages.
    pub transcribe: Option<u32>,
    pub translate: Option<u32>,
    /// Each code, such as "en", with its token, in the tokens' order.
    pub languages: Vec<(String, u32)>,
    /// The language that the checkpoint was tuned for, which then is not detected.
    pub language: Option<u32>,
    /// The task, unless a request has its own.
    pub task: Option<u32>,
    pub suppressed: Vec<u32>,
    /// These are suppressed only as a reply's first token.
    pub suppressed_first: Vec<u32>,
    /// The latest timestamp that a window may start with, counted from the first.
    pub max_initial_timestamp: Option<usize>,
    /// Whether even a short recording is decoded with timestamps.
    pub returns_timestamps: bool,
    pub generation: GenerationConfig,
    max_length: Option<usize>,
}

impl Speech {
    /// `files` has the checkpoint's program too. The tokeniser has the ids that older files lack.
    pub fn read(files: &Files, tokenizer: &Tokenizer) -> Result<Self> {
        let config = Config::of_file(files, CONFIG_FILE)?;
        let own =
            Config::of_file(files, if files.contains_key(GENERATION_FILE) { GENERATION_FILE } else { CONFIG_FILE })?;
        let (features, logits) = (Features::read(&config, files)?, config.size("vocab_size", MULTILINGUAL_VOCABULARY)?);
        own.refuse_unless("repetition_penalty", &["1", "1.0"])?;
        own.refuse_unless("stop_strings", &["[]"])?;
        LONG_FORM_OPTIONS.iter().try_for_each(|key| own.refuse_unless(key, &["false"]))?;
        let generation = GenerationConfig::read_beside(&["suppress_tokens", "begin_suppress_tokens"], &config, files)?;

        let wanted = format!("a token's id, from 1 to {}", logits - 1);
        let id = |key, found: Option<u32>| {
            found.filter(|&id| (1..logits).contains(&(id as usize))).ok_or_else(|| own.invalid(key, &wanted))
        };
        let stated = |key| Ok::<_, millrace_ir::Error>(own.get(key, &wanted)?.or(config.get(key, &wanted)?));
        let start = id("decoder_start_token_id", stated("decoder_start_token_id")?)?;
        let end = id("eos_token_id", generation.end_tokens.first().copied())?;
        let spelt = BTreeMap::from_iter((end..end + MAX_SPECIAL_TOKENS).map(|id| (tokenizer.spelling(id), id)));
        let special = |key, spelling: &str| stated(key).map(|id| id.or(spelt.get(spelling).copied()));

        let named = |key| own.get::<BTreeMap<String, u32>>(key, "an object of names to tokens' ids");
        let (listed, tasks) = (named("lang_to_id")?, named("task_to_id")?.unwrap_or_default());
        let is_multilingual = own.flag("is_multilingual", listed.is_some() || logits >= MULTILINGUAL_VOCABULARY)?;
        let task =
            |name: &str| tasks.get(name).or(spelt.get(&format!("<|{name}|>"))).copied().filter(|_| is_multilingual);
        let mut languages = Vec::new();
        for (spelling, &token) in listed.as_ref().unwrap_or(&spelt).iter().filter(|_| is_multilingual) {
            if listed.is_some() || language_name(bare(spelling)).is_some() {
                languages.push((bare(spelling).to_owned(), id("lang_to_id", Some(token))?));
            }
        }
        languages.sort_by_key(|&(_, token)| token);
        if is_multilingual && languages.is_empty() {
            return Err(own.invalid("lang_to_id", "the languages' tokens, unless 'is_multilingual' is false"));
        }

        // Some write -1 for none.
        let tokens = |key| {
            let ids = own.get::<Vec<i64>>(key, "a list of tokens' ids");
            ids.map(|ids| ids.into_iter().flatten().flat_map(u32::try_from).collect())
        };
        let mut speech = Self {
            sample_rate: features.sample_rate as u32,
            window_samples: features.window_samples(),
            hop_samples: features.hop,
            timestamp_samples: FRAMES_A_POSITION * features.hop,
            max_tokens: config.size("max_target_positions", 448)?,
            logits,
            start,
            end,
            previous: special("prev_sot_token_id", "<|startofprev|>")?,
            no_timestamps: id("no_timestamps_token_id", special("no_timestamps_token_id", "<|notimestamps|>")?)?,
            transcribe: task("transcribe"),
            translate: task("translate"),
            languages,
            language: None,
            task: task("transcribe"),
            suppressed: tokens("suppress_tokens")?,
            suppressed_first: tokens("begin_suppress_tokens")?,
            max_initial_timestamp: own.get::<u32>("max_initial_timestamp_index", "a count")?.map(|it| it as usize),
            returns_timestamps: own.flag("return_timestamps", false)?,
            generation,
            max_length: own.optional_size("max_length")?,
        };
        speech.read_prompt(&own, &config)?;
        Ok(speech)
    }

    /// Finds the language and the task that the files choose, by name or else by forcing their tokens.
    fn read_prompt(&mut self, own: &Config, config: &Config) -> Result<()> {
        let (language, task) = (own.text("language")?, own.text("task")?);
        if let Some(name) = language.as_deref().filter(|_| !self.languages.is_empty()) {
            let unknown = || own.invalid("language", "one of the model's languages");
            self.language = Some(self.find_language(name).ok_or_else(unknown)?);
        }
        match task.as_deref() {
            None | Some("transcribe") => {}
            Some("translate") => self.task = self.translate,
            Some(_) => return Err(own.invalid("task", "transcribe or translate")),
        }
        if language.is_some() || task.is_some() {
            return Ok(());
        }
        const KEY: &str = "forced_decoder_ids";
        let forced = |file: &Config| file.get::<Vec<(usize, Option<u32>)>>(KEY, "a list of positions and tokens' ids");
        let file = if forced(own)?.is_some() { own } else { config };
        for token in forced(file)?.into_iter().flatten().filter_map(|(_, token)| token) {
            if self.languages.iter().any(|language| language.1 == token) {
                self.language = Some(token);
            } else if [self.transcribe, self.translate].contains(&Some(token)) {
                self.task = Some(token);
            } else if token != self.no_timestamps {
                return Err(file.unsupported(KEY, ", since only a language and a task can be forced"));
            }
        }
        Ok(())
    }

    pub fn first_timestamp(&self) -> u32 {
        self.no_timestamps + 1
    }

    /// Its probability after the start token is that of a window in which nobody speaks.
    pub fn no_speech(&self) -> u32 {
        self.no_timestamps - 1
    }

    /// The token of a language, from its code, its token's spelling or its English name, in any case.
    pub fn find_language(&self, language: &str) -> Option<u32> {
        let language = bare(language).to_lowercase();
        let code = language_code(&language).unwrap_or(&language);
        self.languages.iter().find(|it| it.0 == code).map(|&(_, token)| token)
    }

    /// The most tokens that may follow a prompt of so many. `max_length` leaves out a prompt of up to half the context.
    pub fn max_reply(&self, prompt: usize) -> usize {
        let uncounted = prompt.min((self.max_tokens / 2).saturating_sub(1));
        let by_length = self.max_length.map(|length| (length + uncounted).saturating_sub(prompt).max(1));
        self.generation
            .max_new_tokens
            .or(by_length)
            .unwrap_or(DEFAULT_REPLY_TOKENS)
            .min(self.max_tokens.saturating_sub(prompt))
    }
}

/// A special token's spelling without its brackets.
fn bare(spelling: &str) -> &str {
    spelling.strip_prefix("<|").and_then(|rest| rest.strip_suffix("|>")).unwrap_or(spelling)
}
