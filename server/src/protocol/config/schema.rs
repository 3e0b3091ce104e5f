//! Every field of Triton's `model_config.proto`, and what becomes of it here.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use self::Treatment::{Honoured, Ignored, Refused};
use super::pbtxt::Field;

#[derive(Clone, Copy)]
enum Treatment {
    Honoured,
    /// It cannot change an answer. The text says what happens in its place.
    Ignored(&'static str),
    /// It would change answers.
    Refused(&'static str),
}

const NO_DELAY: Treatment = Ignored("requests that are waiting are batched, with no delay or padding");
const NO_TIMEOUT: Treatment = Ignored("the timeout parameter and --request-timeout bound a request");
const NO_RAGGED: Treatment = Refused("a program gets each request's tensors in the shapes that were sent");
const TENSORRT: Treatment = Refused("it describes a TensorRT engine");
const NO_LIBRARY: Treatment = Refused("Millrace loads no libraries for a model");

/// A message's path, some of its fields, and their treatment. `{}` marks a message, `*` a list and `%` a map.
const FIELDS: &[(&str, &str, Treatment)] = &[
    ("", "name platform backend default_model_filename max_batch_size", Honoured),
    ("", "version_policy{} input{}* output{}* dynamic_batching{} sequence_batching{}", Honoured),
    ("", "parameters{}%", Honoured),
    ("", "instance_group{}*", Ignored("--device and --threads say where models run")),
    ("", "optimization{}", Ignored("Millrace's own compiler optimises every model")),
    ("", "model_warmup{}*", Ignored("a model is compiled and loaded when it is stored")),
    ("", "response_cache{}", Ignored("every request is computed")),
    ("", "metric_tags% model_metrics{}", Ignored("metrics have fixed labels and buckets")),
    ("", "batch_input{}* batch_output{}*", NO_RAGGED),
    ("", "runtime model_operations{} model_repository_agents{}", NO_LIBRARY),
    ("", "cc_model_filenames%", Refused("one program serves every device; name it in default_model_filename")),
    ("", "model_transaction_policy{}", Refused("each request gets one reply")),
    ("", "ensemble_scheduling{}", Honoured),
    ("ensemble_scheduling", "step{}*", Honoured),
    ("ensemble_scheduling", "max_inflight_requests", Ignored("the steps run as one plan, with one queue")),
    ("ensemble_scheduling.step", "model_name model_version input_map% output_map%", Honoured),
    ("ensemble_scheduling.step", "model_namespace", Ignored("a server has one model of each name")),
    ("version_policy", "latest{} all{} specific{}", Honoured),
    ("version_policy.latest", "num_versions", Honoured),
    ("version_policy.specific", "versions*", Honoured),
    ("input", "name data_type dims* reshape{} optional", Honoured),
    ("input", "format", Ignored("only clients read it, and /config does not give it")),
    ("input", "allow_ragged_batch", NO_RAGGED),
    ("input", "is_shape_tensor is_non_linear_format_io", TENSORRT),
    ("input.reshape", "shape*", Honoured),
    ("output", "name data_type dims* reshape{} label_filename", Honoured),
    ("output", "is_shape_tensor is_non_linear_format_io", TENSORRT),
    ("output.reshape", "shape*", Honoured),
    ("parameters.value", "string_value", Honoured),
    // Every priority has its place, and a stream's replies are always in order.
    ("dynamic_batching", "priority_levels preserve_ordering default_queue_policy{}", Honoured),
    ("dynamic_batching", "preferred_batch_size* max_queue_delay_microseconds", NO_DELAY),
    ("dynamic_batching", "default_priority_level", Ignored("a request with no priority goes last")),
    ("dynamic_batching", "priority_queue_policy{}%", Ignored("all priorities share one queue")),
    ("dynamic_batching.default_queue_policy", "max_queue_size allow_timeout_override", Honoured),
    ("dynamic_batching.default_queue_policy", "timeout_action default_timeout_microseconds", NO_TIMEOUT),
    ("sequence_batching", "max_sequence_idle_microseconds state{}*", Honoured),
    ("sequence_batching", "direct{} oldest{}", NO_DELAY),
    ("sequence_batching", "control_input{}*", Refused("take it out, and have clients send those inputs")),
    ("sequence_batching", "iterative_sequence", Refused("each request runs once")),
    ("sequence_batching.state", "input_name output_name data_type dims* initial_state{}*", Honoured),
    (
        "sequence_batching.state",
        "use_same_buffer_for_input_output use_growable_memory",
        Ignored("the compiler lays out the state"),
    ),
    ("sequence_batching.state.initial_state", "name data_type dims* zero_data data_file", Honoured),
];

/// What is inside the messages that are ignored. It is listed so that a field from a later Triton is noticed.
const INSIDE_IGNORED: &[(&str, &str)] = &[
    (
        "dynamic_batching.priority_queue_policy.value",
        "max_queue_size allow_timeout_override timeout_action default_timeout_microseconds",
    ),
    ("sequence_batching.direct", "max_queue_delay_microseconds minimum_slot_utilization"),
    (
        "sequence_batching.oldest",
        "max_candidate_sequences preferred_batch_size* max_queue_delay_microseconds preserve_ordering",
    ),
    ("instance_group", "name kind count gpus* profile* passive host_policy"),
    ("instance_group", "rate_limiter{} secondary_devices{}*"),
    ("instance_group.rate_limiter", "resources{}* priority"),
    ("instance_group.rate_limiter.resources", "name global count"),
    ("instance_group.secondary_devices", "kind device_id"),
    ("optimization", "graph{} priority cuda{} execution_accelerators{} eager_batching"),
    ("optimization", "input_pinned_memory{} output_pinned_memory{} gather_kernel_buffer_threshold"),
    ("optimization.graph", "level"),
    ("optimization.input_pinned_memory", "enable"),
    ("optimization.output_pinned_memory", "enable"),
    ("optimization.cuda", "graphs busy_wait_events graph_spec{}* output_copy_stream"),
    ("optimization.cuda.graph_spec", "batch_size input{}% graph_lower_bound{}"),
    ("optimization.cuda.graph_spec.input.value", "dim*"),
    ("optimization.cuda.graph_spec.graph_lower_bound", "batch_size input{}%"),
    ("optimization.cuda.graph_spec.graph_lower_bound.input.value", "dim*"),
    ("optimization.execution_accelerators", "gpu_execution_accelerator{}* cpu_execution_accelerator{}*"),
    ("optimization.execution_accelerators.gpu_execution_accelerator", "name parameters%"),
    ("optimization.execution_accelerators.cpu_execution_accelerator", "name parameters%"),
    ("model_warmup", "name batch_size count inputs{}%"),
    ("model_warmup.inputs.value", "data_type dims* zero_data random_data input_data_file"),
    ("response_cache", "enable"),
    ("model_metrics", "metric_control{}*"),
    ("model_metrics.metric_control", "metric_identifier{} histogram_options{}"),
    ("model_metrics.metric_control.metric_identifier", "family"),
    ("model_metrics.metric_control.histogram_options", "buckets*"),
];

#[derive(Clone, Copy)]
struct Kind {
    is_message: bool,
    is_list: bool,
    is_map: bool,
    treatment: Treatment,
}

fn look_up(message: &str, name: &str) -> Option<Kind> {
    let inside = INSIDE_IGNORED.iter().map(|&(message, names)| (message, names, Honoured));
    let mut rows = FIELDS.iter().copied().chain(inside).filter(|row| row.0 == message);
    rows.find_map(|(_, names, treatment)| {
        let marked = names.split(' ').find(|marked| marked.trim_end_matches(['{', '}', '*', '%']) == name)?;
        let [is_message, is_list, is_map] = ['{', '*', '%'].map(|mark| marked.contains(mark));
        Some(Kind { is_message, is_list, is_map, treatment })
    })
}

fn join(message: &str, name: &str) -> String {
    if message.is_empty() { name.into() } else { format!("{message}.{name}") }
}

/// Protobuf's JSON, as the tree that the same message gives in text. A key may also be in camel case.
pub fn from_json(path: &str, json: &Value) -> Field {
    let object = match json {
        Value::Object(object) => object,
        Value::String(text) => return Field::Scalar(text.clone()),
        other => return Field::Scalar(other.to_string()),
    };
    let mut fields = Vec::new();
    for (key, value) in object {
        let mut name = String::new();
        for each in key.chars() {
            name.extend(each.is_ascii_uppercase().then_some('_'));
            name.push(each.to_ascii_lowercase());
        }
        let (kind, path) = (look_up(path, &name), join(path, &name));
        match value {
            Value::Null => {}
            _ if kind.is_none() => fields.push((name, Field::Scalar(value.to_string()))),
            Value::Array(items) => fields.extend(items.iter().map(|item| (name.clone(), from_json(&path, item)))),
            Value::Object(map) if kind.is_some_and(|kind| kind.is_map) => {
                for (key, value) in map {
                    let value = from_json(&join(&path, "value"), value);
                    let entry = vec![("key".into(), Field::Scalar(key.clone())), ("value".into(), value)];
                    fields.push((name.clone(), Field::Message(entry)));
                }
            }
            _ => fields.push((name, from_json(&path, value))),
        }
    }
    Field::Message(fields)
}

/// A sentence for each field that is not honoured.
#[derive(Default)]
pub struct Review {
    pub ignored: BTreeSet<String>,
    pub refused: BTreeSet<String>,
}

impl Review {
    /// Fails where a field that is known has the wrong form.
    pub fn read(&mut self, message_path: &str, message: &Field) -> Result<()> {
        let mut seen = BTreeSet::new();
        for (name, field) in message.fields() {
            let path = join(message_path, name);
            let Some(kind) = look_up(message_path, name) else {
                self.refused.insert(format!("{path:?} is not a known field, and might change answers"));
                continue;
            };
            ensure!(kind.is_list || kind.is_map || seen.insert(name), "{path} is given twice");
            match kind.treatment {
                Refused(why) => {
                    self.refused.extend(is_set(field).then(|| format!("{path} is not supported: {why}")));
                    continue;
                }
                Ignored(instead) => self.ignored.extend(is_set(field).then(|| format!("{path} is ignored: {instead}"))),
                Honoured => {}
            }
            if !kind.is_map {
                self.read_value(&path, field, kind.is_message)?;
                continue;
            }
            ensure!(matches!(field, Field::Message(_)), "{path} must have keys and values");
            for (part, value) in field.fields() {
                ensure!(matches!(part, "key" | "value"), "{path} has keys and values, and no {part:?}");
                self.read_value(&join(&path, part), value, part == "value" && kind.is_message)?;
            }
        }
        Ok(())
    }

    fn read_value(&mut self, path: &str, field: &Field, is_message: bool) -> Result<()> {
        match (field, is_message) {
            (Field::Message(_), true) => self.read(path, field),
            (Field::Scalar(_), false) => Ok(()),
            (_, true) => bail!("{path} must be a message, in braces"),
            (_, false) => bail!("{path} must be a plain value"),
        }
    }
}

/// What Triton itself writes spells out the defaults.
pub fn is_set(field: &Field) -> bool {
    const DEFAULTS: [&str; 8] = ["", "0", "false", "False", "f", "FORMAT_NONE", "REJECT", "PRIORITY_DEFAULT"];
    match field {
        Field::Scalar(text) => !DEFAULTS.contains(&text.as_str()),
        Field::Message(fields) => fields.iter().any(|(_, field)| is_set(field)),
    }
}
