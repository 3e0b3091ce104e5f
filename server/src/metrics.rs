//! What `/metrics` reports. Labels come only from stored models, never from a request.

use std::time::{Duration, UNIX_EPOCH};

use parking_lot::Mutex;
use prometheus_client::encoding::EncodeLabelSet;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

#[derive(Clone, Debug, Hash, PartialEq, Eq, EncodeLabelSet)]
struct ModelLabels {
    model: String,
}

#[derive(Clone, Debug, Hash, PartialEq, Eq, EncodeLabelSet)]
struct RequestLabels {
    model: String,
    version: u64,
    status: u16,
}

type Histograms = Family<ModelLabels, Histogram, fn() -> Histogram>;

pub struct Metrics {
    registry: Registry,
    requests: Family<RequestLabels, Counter>,
    request_duration: Histograms,
    queue_duration: Histograms,
    batch_size: Histograms,
    pub plan_compilations: Counter,
    pub plan_cache_hits: Counter,
    pub open_connections: Gauge,
    pub store_up: Gauge,
    pub evictions: Counter,
    pub collective_sent_bytes: Counter,
    pub resident_bytes: Gauge,
    resident: Family<[(&'static str, String); 1], Gauge>,
}

impl Metrics {
    pub fn new() -> Self {
        let durations = || Histograms::new_with_constructor(|| Histogram::new(exponential_buckets(1e-4, 2.0, 20)));
        let resident = Family::<_, Gauge>::default();
        let mut metrics = Self {
            registry: Registry::with_prefix("millrace"),
            requests: Family::default(),
            request_duration: durations(),
            queue_duration: durations(),
            batch_size: Histograms::new_with_constructor(|| Histogram::new(exponential_buckets(1.0, 2.0, 9))),
            plan_compilations: Counter::default(),
            plan_cache_hits: Counter::default(),
            open_connections: Gauge::default(),
            store_up: Gauge::default(),
            evictions: Counter::default(),
            collective_sent_bytes: Counter::default(),
            resident_bytes: resident.get_or_create_owned(&[("device", "cpu".into())]),
            resident: resident.clone(),
        };
        let registry = &mut metrics.registry;
        registry.register("requests", "Inference requests answered", metrics.requests.clone());
        registry.register("request_duration_seconds", "Time to answer a request", metrics.request_duration.clone());
        registry.register("queue_duration_seconds", "Time that a request waited", metrics.queue_duration.clone());
        registry.register("batch_size", "Requests in a run", metrics.batch_size.clone());
        registry.register("open_connections", "Clients' connections", metrics.open_connections.clone());
        registry.register("store_up", "1 if the last poll of the store succeeded", metrics.store_up.clone());
        registry.register("plan_compilations", "Plans compiled", metrics.plan_compilations.clone());
        registry.register("plan_cache_hits", "Plans read back from the store", metrics.plan_cache_hits.clone());
        registry.register("evictions", "Idle models unloaded to make room", metrics.evictions.clone());
        registry.register(
            "collective_sent_bytes",
            "Tensors sent to other ranks",
            metrics.collective_sent_bytes.clone(),
        );
        registry.register("resident_bytes", "Memory that counts against the limit", resident);
        let started = ConstGauge::new(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64());
        registry.register("start_time_seconds", "When this server started, since 1970", started);
        metrics
    }

    pub fn set_gpu_resident_bytes(&self, gpu: &str, bytes: usize) {
        self.resident.get_or_create(&[("device", gpu.into())]).set(bytes as i64);
    }

    /// All but the series of the models that are not to be shown.
    pub fn render(&self, shows: impl Fn(&str) -> bool) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry).expect("a String accepts every write");
        // A model's name has nothing in it to escape.
        let is_shown =
            |line: &&str| line.split("model=\"").nth(1).and_then(|rest| rest.split('"').next()).is_none_or(&shows);
        text.split_inclusive('\n').filter(is_shown).collect()
    }

    pub fn for_version(&self, model: &str, version: u64) -> VersionMetrics {
        let labels = ModelLabels { model: model.into() };
        VersionMetrics {
            request_duration: self.request_duration.get_or_create_owned(&labels),
            queue_duration: self.queue_duration.get_or_create_owned(&labels),
            batch_size: self.batch_size.get_or_create_owned(&labels),
            requests: self.requests.clone(),
            by_status: Mutex::default(),
            model: labels.model,
            version,
        }
    }

    pub fn forget_model(&self, model: &str) {
        for histograms in [&self.request_duration, &self.queue_duration, &self.batch_size] {
            histograms.remove(&ModelLabels { model: model.into() });
        }
    }
}

/// One version's series, looked up once so that a request hashes no labels. Its counters go when it is dropped.
pub struct VersionMetrics {
    model: String,
    version: u64,
    requests: Family<RequestLabels, Counter>,
    by_status: Mutex<Vec<(u16, Counter)>>,
    request_duration: Histogram,
    pub queue_duration: Histogram,
    pub batch_size: Histogram,
}

impl VersionMetrics {
    pub fn answered(&self, status: u16, duration: Duration) {
        self.request_duration.observe(duration.as_secs_f64());
        let mut by_status = self.by_status.lock();
        let index = by_status.iter().position(|(known, _)| *known == status).unwrap_or_else(|| {
            by_status.push((status, self.requests.get_or_create_owned(&self.labels(status))));
            by_status.len() - 1
        });
        by_status[index].1.inc();
    }

    fn labels(&self, status: u16) -> RequestLabels {
        RequestLabels { model: self.model.clone(), version: self.version, status }
    }
}

impl Drop for VersionMetrics {
    fn drop(&mut self) {
        for (status, _) in self.by_status.lock().iter() {
            self.requests.remove(&self.labels(*status));
        }
    }
}
