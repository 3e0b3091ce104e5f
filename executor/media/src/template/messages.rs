//! OpenAI's messages, in the form that templates expect.

use millrace_ir::Result;
use serde_json::{Map, Value as Json};

use super::invalid;
use crate::check_json_keys;

pub fn normalize(messages: &[Json], knows_developer: bool) -> Result<Vec<Json>> {
    if messages.is_empty() {
        return Err(invalid("messages", "must hold at least one message"));
    }
    let each = |(index, it)| message(it, &format!("messages[{index}]"), knows_developer).map(Json::Object);
    messages.iter().enumerate().map(each).collect()
}

/// Gives empty content to each message that has none, and says whether there was one.
pub fn fill_content(messages: &mut [Json]) -> bool {
    messages.iter_mut().filter(|it| it["content"].is_null()).map(|it| it["content"] = "".into()).count() > 0
}

fn message(given: &Json, place: &str, knows_developer: bool) -> Result<Map<String, Json>> {
    let fields = given.as_object().ok_or_else(|| invalid(place, "must be an object"))?;
    // Templates ask whether a key is there, so one that is null or lists no calls must not be.
    let is_absent = |key: &str, value: &Json| value.is_null() || (key == "tool_calls" && *value == Json::Array(vec![]));
    let mut message = fields.clone();
    message.retain(|key, value| !is_absent(key, value));

    let role = given["role"].as_str().filter(|role| !role.is_empty());
    let role = role.ok_or_else(|| invalid(format!("{place}.role"), "must be a role, such as \"user\""))?;
    if role == "developer" && !knows_developer {
        message["role"] = "system".into();
    }
    match &given["content"] {
        Json::String(_) => {}
        Json::Null if role == "assistant" => {}
        Json::Array(parts) => message["content"] = join(parts, place)?.into(),
        _ => return Err(invalid(format!("{place}.content"), "must be a string or a list of text parts")),
    }
    if let Some(calls) = message.get_mut("tool_calls") {
        let calls = calls.as_array_mut().ok_or_else(|| invalid(format!("{place}.tool_calls"), "must be a list"))?;
        for (index, call) in calls.iter_mut().enumerate() {
            parse_arguments(call, &format!("{place}.tool_calls[{index}].function"))?;
        }
    }
    Ok(message)
}

fn join(parts: &[Json], place: &str) -> Result<String> {
    let mut texts = Vec::new();
    for (index, part) in parts.iter().enumerate() {
        let fault = |what: String| invalid(format!("{place}.content[{index}]"), what);
        texts.push(match (part["type"].as_str(), part["text"].as_str()) {
            (Some("text"), Some(text)) => text,
            (Some("text") | None, _) => return Err(fault("must have the type \"text\", and a text".into())),
            (Some(other), _) => return Err(fault(format!("the model reads only text, not {other:.40}"))),
        });
    }
    Ok(texts.join("\n"))
}

/// Arguments are JSON text on the wire, but an object in a template.
fn parse_arguments(call: &mut Json, place: &str) -> Result<()> {
    if !call["function"]["name"].is_string() {
        return Err(invalid(format!("{place}.name"), "must be a string"));
    }
    let arguments = &mut call["function"]["arguments"];
    let object = match arguments.take() {
        Json::Null => Ok(Map::new()),
        Json::String(text) if text.trim().is_empty() => Ok(Map::new()),
        Json::String(text) => {
            check_json_keys(&text).map_err(|error| invalid(format!("{place}.arguments"), format!("are {error}")))?;
            serde_json::from_str(&text)
        }
        other => serde_json::from_value(other),
    };
    let fault = |error| invalid(format!("{place}.arguments"), format!("must be a JSON object: {error:.200}"));
    *arguments = Json::Object(object.map_err(|error| fault(error.to_string()))?);
    Ok(())
}
