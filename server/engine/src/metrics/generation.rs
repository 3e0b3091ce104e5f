//! The series of the models that generate.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::{Histograms, ModelFamily, ModelLabels};

/// Names and descriptions, in the order of the fields of [`GenerationMetrics`].
const DURATIONS: [(&str, &str); 2] = [
    ("time_to_first_token_seconds", "From a request's arrival to a prompt's first generated token"),
    ("time_between_tokens_seconds", "From one token of a sequence to the next"),
];
const COUNTS: [(&str, &str); 6] = [
    ("prompt_tokens", "Tokens of the prompts that were answered"),
    ("cached_prompt_tokens", "Those of them that were found in the cache"),
    ("generated_tokens", "Tokens that were generated"),
    ("drafted_tokens", "Tokens that were guessed, and verified in a step"),
    ("accepted_tokens", "Those of them that were right, and so spared a step"),
    ("preemptions", "Sequences that gave up their cache for want of memory"),
];
const SIZES: [(&str, &str); 2] = [
    ("cache_used_bytes", "Keys and values of the sequences that are generating"),
    ("cache_idle_bytes", "Keys and values that are kept for their prefixes"),
];

pub struct GenerationMetrics {
    pub first_token: Histogram,
    pub between_tokens: Histogram,
    pub prompt_tokens: Counter,
    pub cached_tokens: Counter,
    pub generated_tokens: Counter,
    pub drafted_tokens: Counter,
    pub accepted_tokens: Counter,
    pub preemptions: Counter,
    pub cache_used_bytes: Gauge,
    pub cache_idle_bytes: Gauge,
}

#[derive(Clone)]
pub(super) struct GenerationFamilies {
    durations: [Histograms; DURATIONS.len()],
    counts: [ModelFamily<ModelLabels, Counter>; COUNTS.len()],
    sizes: [ModelFamily<ModelLabels, Gauge>; SIZES.len()],
}

impl GenerationFamilies {
    pub fn new(durations: impl Fn() -> Histograms) -> Self {
        Self {
            durations: DURATIONS.map(|_| durations()),
            counts: COUNTS.map(|_| ModelFamily::new(Counter::default)),
            sizes: SIZES.map(|_| ModelFamily::new(Gauge::default)),
        }
    }

    pub fn for_model(&self, labels: &ModelLabels) -> GenerationMetrics {
        let [first_token, between_tokens] = self.durations.each_ref().map(|family| family.get_or_create(labels));
        let [prompt_tokens, cached_tokens, generated_tokens, drafted_tokens, accepted_tokens, preemptions] =
            self.counts.each_ref().map(|family| family.get_or_create(labels));
        let [cache_used_bytes, cache_idle_bytes] = self.sizes.each_ref().map(|family| family.get_or_create(labels));
        GenerationMetrics {
            first_token,
            between_tokens,
            prompt_tokens,
            cached_tokens,
            generated_tokens,
            drafted_tokens,
            accepted_tokens,
            preemptions,
            cache_used_bytes,
            cache_idle_bytes,
        }
    }

    pub fn register(&self, registry: &mut Registry, is_shown: &impl Fn(&ModelLabels) -> bool) {
        DURATIONS
            .iter()
            .zip(&self.durations)
            .for_each(|(&(name, help), it)| registry.register(name, help, it.select(is_shown)));
        COUNTS
            .iter()
            .zip(&self.counts)
            .for_each(|(&(name, help), it)| registry.register(name, help, it.select(is_shown)));
        SIZES
            .iter()
            .zip(&self.sizes)
            .for_each(|(&(name, help), it)| registry.register(name, help, it.select(is_shown)));
    }

    pub fn remove(&self, labels: &ModelLabels) {
        self.durations.iter().for_each(|family| family.remove(labels));
        self.counts.iter().for_each(|family| family.remove(labels));
        self.sizes.iter().for_each(|family| family.remove(labels));
    }
}
