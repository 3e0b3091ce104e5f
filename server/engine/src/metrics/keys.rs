//! The series of keys.

use std::collections::BTreeMap;
use std::sync::Arc;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;

use super::Selection;

/// Keys of one name share these, so that replacing a key does not reset them.
#[derive(Default)]
pub struct KeyMetrics {
    pub requests: Counter,
    pub refusals: Counter,
    pub tokens: Counter,
}

pub(super) fn register(registry: &mut Registry, keys: &BTreeMap<String, Arc<KeyMetrics>>) {
    let mut add = |name, help, counter: fn(&KeyMetrics) -> &Counter| {
        let series = keys.iter().map(|(key, metrics)| ([("key", key.clone())], counter(metrics).clone()));
        registry.register(name, help, Selection(series.collect()));
    };
    add("key_requests", "Requests that the keys of a name were allowed", |it| &it.requests);
    add("key_refusals", "Requests that their limits refused", |it| &it.refusals);
    add("key_tokens", "Tokens that models read and generated for them", |it| &it.tokens);
}
