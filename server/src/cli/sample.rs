//! A first request for a newcomer to paste.

use std::net::SocketAddr;

use millrace_checkpoints::{Medium, Task};
use millrace_engine::catalog::{TensorInfo, Version};
use serde_json::{Value, json};

use super::terminal::printable;
use crate::api::route_of;

const MAX_ELEMENTS: usize = 16;
const MAX_BODY_BYTES: usize = 400;

/// Asks a model for its task. One that has none is run on ones if they fit on a line, or else asked what it takes.
pub fn curl_line(address: SocketAddr, version: &Version) -> String {
    if let Some(task) = version.signature.task {
        if version.signature.lacks_template {
            let body = json!({"model": version.model, "prompt": "Once upon a time", "max_tokens": 32});
            return format!("curl http://{address}/v1/completions -d '{body}'");
        }
        let url = format!("http://{address}{}", route_of(task, version.signature.medium, &version.model));
        return match version.signature.medium {
            Medium::Text => format!("curl {url} -d '{}'", text_request(task, &version.model)),
            Medium::Picture => format!("curl {url} --data-binary @picture.jpg"),
            Medium::Sound => format!("curl {url} -F model={} -F file=@recording.mp3", version.model),
        };
    }
    let url = format!("http://{address}/v2/models/{}", version.model);
    let inputs: Option<Vec<Value>> = version.signature.inputs.iter().map(ones).collect();
    let body = inputs.map(|inputs| json!({ "inputs": inputs }).to_string());
    // Names come from the program, and must not be able to end the shell's quotes or steer the terminal.
    let is_safe = |body: &String| !body.contains('\'') && printable(body) == *body;
    match body.filter(|body| body.len() <= MAX_BODY_BYTES && is_safe(body)) {
        Some(body) => format!("curl {url}/infer -d '{body}'"),
        None => format!("curl {url}"),
    }
}

fn text_request(task: Task, model: &str) -> Value {
    match task {
        Task::Embed => json!({"model": model, "input": "hello world"}),
        Task::Rerank => {
            json!({"model": model, "query": "What turns a mill?", "documents": ["Flour.", "A water wheel."]})
        }
        Task::Classify => json!({"inputs": "What a fine morning!"}),
        Task::Tag => json!({"inputs": "Ada Lovelace lived in London."}),
        Task::Answer => json!({"inputs": {"question": "What turns the mill?", "context": "Water turns the mill."}}),
        Task::Generate | Task::Transcribe => {
            json!({"model": model, "messages": [{"role": "user", "content": "Hello"}]})
        }
    }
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
