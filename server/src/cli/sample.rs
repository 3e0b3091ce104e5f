//! A first request for a newcomer to paste.

use millrace_checkpoints::{Medium, Task};
use millrace_engine::catalog::{TensorInfo, Version};
use serde_json::{Value, json};

use super::terminal::printable;
use crate::api::route_of;

const MAX_ELEMENTS: usize = 16;
const MAX_BODY_BYTES: usize = 400;
const PICTURE: &str = "picture.jpg";
const RECORDING: &str = "recording.mp3";

/// Asks a model for its task. One that has none is run on ones if they fit on a line, or else asked what it takes.
pub fn curl_line(server: &str, version: &Version) -> String {
    if let Some(task) = version.signature.task {
        if version.signature.lacks_template {
            let body = json!({"model": version.model, "prompt": "Once upon a time", "max_tokens": 32});
            return format!("curl {server}/v1/completions -d '{body}'");
        }
        let (model, medium) = (&version.model, version.signature.medium);
        return format!("curl {server}{} {}", route_of(task, medium, model), body_flags(task, medium, model));
    }
    let url = format!("{server}/v2/models/{}", version.model);
    let inputs: Option<Vec<Value>> = version.signature.inputs.iter().map(ones).collect();
    let body = inputs.map(|inputs| json!({ "inputs": inputs }).to_string());
    // Names come from the program, and must not be able to end the shell's quotes or steer the terminal.
    let is_safe = |body: &String| !body.contains('\'') && printable(body) == *body;
    match body.filter(|body| body.len() <= MAX_BODY_BYTES && is_safe(body)) {
        Some(body) => format!("curl {url}/infer -d '{body}'"),
        None => format!("curl {url}"),
    }
}

/// What a sample calls the file that it sends.
pub fn file_name(medium: Medium) -> Option<&'static str> {
    match medium {
        Medium::Text => None,
        Medium::Picture => Some(PICTURE),
        Medium::Sound => Some(RECORDING),
    }
}

fn body_flags(task: Task, medium: Medium, model: &str) -> String {
    let body = match task {
        Task::Transcribe => return format!("-F model={model} -F file=@{RECORDING}"),
        _ if medium == Medium::Picture => return format!("--data-binary @{PICTURE}"),
        Task::Embed => json!({"model": model, "input": "hello world"}),
        Task::Rerank => {
            json!({"model": model, "query": "What turns a mill?", "documents": ["Flour.", "A water wheel."]})
        }
        Task::Classify => json!({"inputs": "What a fine morning!"}),
        Task::Tag => json!({"inputs": "Ada Lovelace lived in London."}),
        Task::Answer => json!({"inputs": {"question": "What turns the mill?", "context": "Water turns the mill."}}),
        Task::Generate => json!({"model": model, "messages": [{"role": "user", "content": "Hello"}]}),
    };
    format!("-d '{body}'")
}

fn ones(input: &TensorInfo) -> Option<Value> {
    let shape: Vec<usize> = input.shape.as_ref()?.iter().map(|axis| axis.fixed_size().unwrap_or(1)).collect();
    let count = millrace_ir::element_count(&shape).ok().filter(|&count| count <= MAX_ELEMENTS)?;
    let one = match input.datatype.as_str() {
        "BOOL" => json!(true),
        "BYTES" => json!("text"),
        _ => json!(1),
    };
    Some(json!({"name": input.name, "datatype": input.datatype, "shape": shape, "data": vec![one; count]}))
}
