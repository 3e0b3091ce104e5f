//! Finds chat templates and special tokens among a checkpoint's files.

use std::collections::BTreeMap;

use millrace_ir::Result;
use serde_json::Value as Json;

use super::{DEFAULT, invalid};
use crate::Files;
use crate::tokenizer_files::{parse, text};

type Named = BTreeMap<String, String>;

/// The templates and the special tokens, each by name.
pub fn read(files: &Files, overriding: Option<&str>) -> Result<(Named, Named)> {
    let json = |path: &str| parse::<Json>(files, path).map(Option::unwrap_or_default);
    let config = json("tokenizer_config.json")?;
    let mut tokens = special_tokens(&config);
    // The older file wins, as in transformers, unless the configuration is new enough to list the added tokens.
    for (name, token) in special_tokens(&json("special_tokens_map.json")?) {
        if config["added_tokens_decoder"].is_null() || !tokens.contains_key(&name) {
            tokens.insert(name, token);
        }
    }
    if let Some(source) = overriding {
        return Ok((Named::from([(DEFAULT.into(), source.into())]), tokens));
    }

    let mut sources = Named::new();
    for path in files.keys() {
        let additional = path.strip_prefix("additional_chat_templates/").and_then(|it| it.strip_suffix(".jinja"));
        if let Some(name) = additional.or((path == "chat_template.jinja").then_some(DEFAULT)) {
            sources.insert(name.into(), text(files, path)?.unwrap_or_default().into_owned());
        }
    }
    if sources.is_empty() {
        sources = listed(&config, "tokenizer_config.json")?;
    }
    // This is a processor's file, which a tokeniser's own template comes before.
    if sources.is_empty() {
        sources = listed(&json("chat_template.json")?, "chat_template.json")?;
    }
    Ok((sources, tokens))
}

fn special_tokens(file: &Json) -> Named {
    let entries = [file, &file["extra_special_tokens"]].into_iter().filter_map(Json::as_object).flatten();
    entries
        .filter(|(name, _)| name.ends_with("_token"))
        .filter_map(|(name, token)| Some((name.clone(), token.as_str().or(token["content"].as_str())?.into())))
        .collect()
}

fn listed(file: &Json, path: &str) -> Result<Named> {
    let entry = |it: &Json| Some((it["name"].as_str()?.into(), it["template"].as_str()?.into()));
    let sources = match &file["chat_template"] {
        Json::Null => Some(Named::new()),
        Json::String(source) => Some(Named::from([(DEFAULT.into(), source.clone())])),
        Json::Array(entries) => entries.iter().map(entry).collect(),
        _ => None,
    };
    sources.ok_or_else(|| invalid(path, "chat_template must be a string, or a list of names and templates"))
}
