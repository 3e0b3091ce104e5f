//! Owns what `/metrics` reports. Labels come only from stored models and keys, never from a request.

mod generation;
mod keys;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::hash::Hash;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, UNIX_EPOCH};

use parking_lot::Mutex;
use prometheus_client::encoding::{EncodeLabelSet, EncodeMetric, MetricEncoder};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::metrics::{MetricType, TypedMetric};
use prometheus_client::registry::Registry;

use self::generation::GenerationFamilies;
pub use self::generation::GenerationMetrics;
pub use self::keys::KeyMetrics;

#[derive(Clone, Debug, Hash, PartialEq, Eq, EncodeLabelSet)]
struct ModelLabels {
    model: String,
}

#[derive(Clone, Debug, Hash, PartialEq, Eq, EncodeLabelSet)]
struct VersionLabels {
    model: String,
    version: u64,
}

#[derive(Clone, Debug, Hash, PartialEq, Eq, EncodeLabelSet)]
struct RequestLabels {
    model: String,
    version: u64,
    status: u16,
}

/// A family whose series can be listed, so that a reader gets only those of its own models.
#[derive(Clone)]
struct ModelFamily<L, M> {
    series: Arc<Mutex<HashMap<L, M>>>,
    make: fn() -> M,
}

impl<L: Clone + Hash + Eq, M: Clone> ModelFamily<L, M> {
    fn new(make: fn() -> M) -> Self {
        Self { series: Arc::default(), make }
    }

    fn get_or_create(&self, labels: &L) -> M {
        self.series.lock().entry(labels.clone()).or_insert_with(self.make).clone()
    }

    fn remove(&self, labels: &L) {
        self.series.lock().remove(labels);
    }

    fn select(&self, shows: impl Fn(&L) -> bool) -> Selection<L, M> {
        let series = self.series.lock();
        let shown = series.iter().filter(|(labels, _)| shows(labels));
        Selection(shown.map(|(labels, metric)| (labels.clone(), metric.clone())).collect())
    }
}

#[derive(Debug)]
struct Selection<L, M>(Vec<(L, M)>);

impl<L: EncodeLabelSet, M: EncodeMetric + TypedMetric> EncodeMetric for Selection<L, M> {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        self.0.iter().try_for_each(|(labels, metric)| metric.encode(encoder.encode_family(labels)?))
    }

    fn metric_type(&self) -> MetricType {
        M::TYPE
    }

    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

type Histograms<L = ModelLabels> = ModelFamily<L, Histogram>;

fn durations<L: Clone + Hash + Eq>() -> Histograms<L> {
    Histograms::new(|| Histogram::new(exponential_buckets(1e-4, 2.0, 20)))
}

/// One version's series of a family. It is made when it is first used, since most versions take no requests.
struct VersionHistogram {
    family: Histograms<VersionLabels>,
    labels: VersionLabels,
    series: OnceLock<Histogram>,
}

impl VersionHistogram {
    fn observe(&self, duration: Duration) {
        self.series.get_or_init(|| self.family.get_or_create(&self.labels)).observe(duration.as_secs_f64());
    }
}

impl Drop for VersionHistogram {
    fn drop(&mut self) {
        self.series.get().inspect(|_| self.family.remove(&self.labels));
    }
}

pub struct Metrics {
    start_time_seconds: f64,
    requests: ModelFamily<RequestLabels, Counter>,
    request_duration: Histograms,
    queue_duration: Histograms,
    batch_size: Histograms,
    version_duration: Histograms<VersionLabels>,
    version_first_token: Histograms<VersionLabels>,
    generation: GenerationFamilies,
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
    pub(crate) fn new() -> Self {
        let resident = Family::<_, Gauge>::default();
        Self {
            start_time_seconds: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64(),
            requests: ModelFamily::new(Counter::default),
            request_duration: durations(),
            queue_duration: durations(),
            batch_size: Histograms::new(|| Histogram::new(exponential_buckets(1.0, 2.0, 9))),
            version_duration: durations(),
            version_first_token: durations(),
            generation: GenerationFamilies::new(durations),
            plan_compilations: Counter::default(),
            plan_cache_hits: Counter::default(),
            open_connections: Gauge::default(),
            store_up: Gauge::default(),
            evictions: Counter::default(),
            collective_sent_bytes: Counter::default(),
            resident_bytes: resident.get_or_create_owned(&[("device", "cpu".into())]),
            resident,
        }
    }

    pub fn set_gpu_resident_bytes(&self, gpu: &str, bytes: usize) {
        self.resident.get_or_create(&[("device", gpu.into())]).set(bytes as i64);
    }

    /// All but the series of the models that are not to be shown.
    pub fn render(&self, shows: impl Fn(&str) -> bool, keys: &BTreeMap<String, Arc<KeyMetrics>>) -> String {
        let mut registry = Registry::with_prefix("millrace");
        let is_shown = |labels: &ModelLabels| shows(&labels.model);
        registry.register(
            "requests",
            "Inference requests answered",
            self.requests.select(|labels| shows(&labels.model)),
        );
        registry.register(
            "request_duration_seconds",
            "Time to answer a request",
            self.request_duration.select(is_shown),
        );
        registry.register("queue_duration_seconds", "Time that a request waited", self.queue_duration.select(is_shown));
        registry.register("batch_size", "Requests in a run", self.batch_size.select(is_shown));
        for (name, help, family) in [
            ("version_duration_seconds", "Time that a version took to answer with success", &self.version_duration),
            ("version_time_to_first_token_seconds", "Time to a version's first token", &self.version_first_token),
        ] {
            registry.register(name, help, family.select(|labels| shows(&labels.model)));
        }
        keys::register(&mut registry, keys);
        self.generation.register(&mut registry, &is_shown);
        registry.register("open_connections", "Clients' connections", self.open_connections.clone());
        registry.register("store_up", "1 if the last poll of the store succeeded", self.store_up.clone());
        registry.register("plan_compilations", "Plans compiled", self.plan_compilations.clone());
        registry.register("plan_cache_hits", "Plans read back from the store", self.plan_cache_hits.clone());
        registry.register("evictions", "Idle models unloaded to make room", self.evictions.clone());
        registry.register("collective_sent_bytes", "Tensors sent to other ranks", self.collective_sent_bytes.clone());
        registry.register("resident_bytes", "Memory that counts against the limit", self.resident.clone());
        let started = ConstGauge::new(self.start_time_seconds);
        registry.register("start_time_seconds", "When this server started, since 1970", started);
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).expect("a String accepts every write");
        text
    }

    pub fn for_version(&self, model: &str, version: u64) -> VersionMetrics {
        let labels = ModelLabels { model: model.into() };
        let own = |family: &Histograms<VersionLabels>| VersionHistogram {
            family: family.clone(),
            labels: VersionLabels { model: model.into(), version },
            series: OnceLock::new(),
        };
        VersionMetrics {
            duration: own(&self.version_duration),
            first_token: own(&self.version_first_token),
            request_duration: self.request_duration.get_or_create(&labels),
            queue_duration: self.queue_duration.get_or_create(&labels),
            batch_size: self.batch_size.get_or_create(&labels),
            requests: self.requests.clone(),
            by_status: Mutex::default(),
            generation: self.generation.clone(),
            model: labels.model,
            version,
        }
    }

    pub fn forget_model(&self, model: &str) {
        self.generation.remove(&ModelLabels { model: model.into() });
        for histograms in [&self.request_duration, &self.queue_duration, &self.batch_size] {
            histograms.remove(&ModelLabels { model: model.into() });
        }
    }
}

/// One version's series, looked up once so that a request hashes no labels. Its counters go when it is dropped.
pub struct VersionMetrics {
    model: String,
    version: u64,
    requests: ModelFamily<RequestLabels, Counter>,
    by_status: Mutex<Vec<(u16, Counter)>>,
    generation: GenerationFamilies,
    duration: VersionHistogram,
    first_token: VersionHistogram,
    request_duration: Histogram,
    pub queue_duration: Histogram,
    pub batch_size: Histogram,
}

impl VersionMetrics {
    pub fn answered(&self, status: u16, duration: Duration) {
        self.request_duration.observe(duration.as_secs_f64());
        // A version that fails at once must not look fast.
        if status == 200 {
            self.duration.observe(duration);
        }
        let mut by_status = self.by_status.lock();
        let index = by_status.iter().position(|(known, _)| *known == status).unwrap_or_else(|| {
            by_status.push((status, self.requests.get_or_create(&self.labels(status))));
            by_status.len() - 1
        });
        by_status[index].1.inc();
    }

    pub fn gave_first_token(&self, after: Duration) {
        self.first_token.observe(after);
    }

    /// Only a model that generates has these series.
    pub fn generation(&self) -> GenerationMetrics {
        self.generation.for_model(&ModelLabels { model: self.model.clone() })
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
