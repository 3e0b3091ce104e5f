//! The OpenAPI description. Each route describes its own success; the errors follow from its form and
//! its kind, and are added here.

use std::sync::LazyLock;

use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use millrace_engine::error::{Code, Error};
use serde_json::{Value, json};
use utoipa::OpenApi;

use super::tasks::openai::{self, OpenAiError};

#[derive(OpenApi)]
#[openapi(
    info(title = "Millrace"),
    components(schemas(Error, OpenAiError)),
    tags(
        (name = "models", description = "Upload, inspect and delete models"),
        (name = "text", description = "Text in, in OpenAI's, Cohere's and Hugging Face's forms"),
        (name = "inference", description = "The Open Inference Protocol (KServe v2), with binary tensors"),
        (name = "triton", description = "Triton's extensions: repository, configuration and statistics"),
        (name = "keys", description = "Make and revoke keys"),
        (name = "operations", description = "Health, metrics and what this server supports"),
    )
)]
pub struct Spec;

/// What an operation's errors depend on.
struct Form {
    needs_key: bool,
    has_parameters: bool,
    has_path_parameters: bool,
    has_body: bool,
}

struct Failure {
    name: &'static str,
    /// One of the codes that have this status.
    code: Code,
    description: &'static str,
    example: &'static str,
    /// Whether a route of any kind can fail so.
    befalls: fn(&Form) -> bool,
}

const FAILURES: [Failure; 9] = [
    Failure {
        name: "BadRequest",
        code: Code::InvalidRequest,
        description: "The request or the program is wrong, or the inputs made an operator fail",
        example: "input 'pixels' is INT64, but the model takes FP32",
        befalls: |form| form.has_parameters || form.has_body,
    },
    Failure {
        name: "Unauthenticated",
        code: Code::Unauthenticated,
        description: "The key is missing, wrong, expired or revoked",
        example: "this server needs a key; send Authorization: Bearer KEY",
        befalls: |form| form.needs_key,
    },
    Failure {
        name: "Forbidden",
        code: Code::Forbidden,
        description: "The key lacks the role or the model, or the request is from another site",
        example: "this needs a key with the role deploy, and this one has infer",
        befalls: |_| true,
    },
    Failure {
        name: "NotFound",
        code: Code::NotFound,
        description: "What the request names does not exist",
        example: "model \"digits\" has no version 3",
        befalls: |form| form.has_path_parameters,
    },
    Failure {
        name: "Conflict",
        code: Code::Conflict,
        description: "The change does not fit what is stored",
        example: "traffic weights name version 2",
        befalls: |_| false,
    },
    Failure {
        name: "TooLarge",
        code: Code::TooLarge,
        description: "A body, a run or a model is over a limit",
        example: "the body is larger than --max-request-bytes, which is 256.0 MiB",
        befalls: |form| form.has_body,
    },
    Failure {
        name: "Overloaded",
        code: Code::Overloaded,
        description: "The queue or the memory is full, or the key has reached one of its limits",
        example: "model \"digits\" version 1 already has 1024 requests waiting, which is its max_queue",
        befalls: |form| form.needs_key,
    },
    Failure {
        name: "Unavailable",
        code: Code::Unavailable,
        description: "The store, a device or a peer has failed, or the model is not ready",
        example: "model \"digits\" version 1 is unloaded on this server",
        befalls: |form| form.needs_key,
    },
    Failure {
        name: "DeadlineExceeded",
        code: Code::DeadlineExceeded,
        description: "The timeout passed, and the work was stopped",
        example: "no answer within 1m",
        befalls: |_| false,
    },
];

/// Get this description
#[utoipa::path(
    get, path = "/openapi.json", tag = "operations",
    responses((status = 200, description = "OpenAPI 3.1", body = Object))
)]
pub async fn get_spec() -> impl IntoResponse {
    static SPEC: LazyLock<String> = LazyLock::new(|| format!("{:#}\n", complete(json!(super::routes().get_openapi()))));
    ([(CONTENT_TYPE, "application/json")], SPEC.as_str())
}

fn complete(mut spec: Value) -> Value {
    for (path, item) in spec["paths"].as_object_mut().into_iter().flatten() {
        let form = if openai::is_route(path) { "OpenAi" } else { "" };
        let refer = |name: &str| json!({"$ref": format!("#/components/responses/{form}{name}")});
        for (_, operation) in item.as_object_mut().into_iter().flatten() {
            let [has_parameters, has_body] = ["parameters", "requestBody"].map(|key| operation.get(key).is_some());
            let needs_key = operation["security"] != json!([]);
            let form = Form { needs_key, has_parameters, has_path_parameters: path.contains('{'), has_body };
            for Failure { name, code, befalls, .. } in FAILURES {
                let status = code.status().to_string();
                if befalls(&form) || operation["responses"].get(&status).is_some() {
                    operation["responses"][status] = refer(name);
                }
            }
            operation["responses"]["default"] = refer("OtherError");
            // utoipa takes a body that may be left out for one that may be null.
            if let Some(schema) = operation.pointer_mut("/requestBody/content/application~1json/schema")
                && schema.pointer("/oneOf/1/type") == Some(&json!("null"))
            {
                *schema = schema["oneOf"][0].take();
            }
        }
    }

    let responses = &mut spec["components"]["responses"];
    let failures = FAILURES.map(|it| (it.name, it.description, it.code.error(it.example)));
    for (name, description, example) in
        failures.into_iter().chain([("OtherError", "Any other error", Error::panicked("this request"))])
    {
        responses[name] = error_response(description, "Error", json!(example));
        if example.code != Code::Conflict {
            responses[format!("OpenAi{name}")] =
                error_response(description, "OpenAiError", json!(OpenAiError::from(example)));
        }
    }
    for name in ["Overloaded", "OpenAiOverloaded"] {
        responses[name]["headers"] =
            json!({"Retry-After": {"description": "Seconds to wait", "schema": {"type": "integer"}}});
    }
    spec.sort_all_objects();
    spec
}

fn error_response(description: &str, schema: &str, example: Value) -> Value {
    let content = json!({"schema": {"$ref": format!("#/components/schemas/{schema}")}, "example": example});
    json!({"description": description, "content": {"application/json": content}})
}
