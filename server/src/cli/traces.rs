//! Sends spans to an OpenTelemetry collector, if its standard variables name one.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use millrace_engine::{host, trace};
use opentelemetry::trace::TracerProvider;
use opentelemetry::{Key, KeyValue};
use opentelemetry_otlp::WithHttpConfig;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SdkTracerProvider, SpanData, SpanExporter};
use reqwest::Url;

use super::client::http::trusted_roots;

/// A collector that is down must not hold up a stop.
const LAST_EXPORT: Duration = Duration::from_secs(1);
/// The standard's default.
const TIMEOUT_MILLIS: u64 = 10_000;

/// Sends the last spans when it is dropped.
pub struct Exporting(SdkTracerProvider);

impl Drop for Exporting {
    fn drop(&mut self) {
        // They are lost if it fails.
        let _ = self.0.shutdown_with_timeout(LAST_EXPORT);
    }
}

/// A platform may set these variables for every process, so one that cannot be followed does not stop the server.
pub fn start() -> Option<Exporting> {
    let is = |name, value: &str| variable(name).is_some_and(|given| given.eq_ignore_ascii_case(value));
    let endpoint = exporter_variable("ENDPOINT")?;
    if is("OTEL_SDK_DISABLED", "true") || is("OTEL_TRACES_EXPORTER", "none") {
        return None;
    }
    let provider = provider(endpoint).inspect_err(|error| tracing::warn!("sending no traces: {error:#}")).ok()?;
    trace::install(provider.tracer("millrace"));
    tracing::info!("sending traces");
    Some(Exporting(provider))
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The name and the value of the one for traces, or else of the one for all signals.
fn exporter_variable(ending: &str) -> Option<(String, String)> {
    let names = ["TRACES_", ""].map(|signal| format!("OTEL_EXPORTER_OTLP_{signal}{ending}"));
    names.into_iter().find_map(|name| variable(&name).map(|value| (name, value)))
}

fn provider((name, endpoint): (String, String)) -> Result<SdkTracerProvider> {
    let url = Url::parse(&endpoint).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.with_context(|| format!("{name} must be a URL, as in http://collector:4318"))?;
    if let Some((name, protocol)) = exporter_variable("PROTOCOL") {
        ensure!(protocol == "http/protobuf", "{name} must be http/protobuf, which collectors take on port 4318");
    }
    let defaults = [
        KeyValue::new("service.name", "millrace"),
        KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
        KeyValue::new("host.name", host::name()),
    ];
    let given = Resource::builder().build();
    let is_given = |key: &Key| given.get(key).is_some_and(|value| !value.as_str().starts_with("unknown_service"));
    let resource = Resource::builder().with_attributes(defaults.into_iter().filter(|it| !is_given(&it.key))).build();
    let inner = opentelemetry_otlp::SpanExporter::builder().with_http().with_http_client(client(&url)?).build()?;
    let exporter = Exporter { inner, variable: name, has_failed: AtomicBool::new(false) };
    Ok(SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter).build())
}

fn client(collector: &Url) -> Result<reqwest::blocking::Client> {
    let millis = exporter_variable("TIMEOUT").and_then(|(_, millis)| millis.parse().ok()).unwrap_or(TIMEOUT_MILLIS);
    let builder = reqwest::blocking::Client::builder().timeout((millis > 0).then(|| Duration::from_millis(millis)));
    let builder = match exporter_variable("CERTIFICATE") {
        // A small container may have no certificates to load.
        _ if collector.scheme() == "http" => builder.tls_certs_only([]),
        Some((name, file)) => builder.tls_certs_only(trusted_roots(&name, file.as_ref())?),
        None => builder,
    };
    Ok(builder.build()?)
}

/// Logs when the collector stops taking spans and when it is back, and not each batch that is lost.
#[derive(Debug)]
struct Exporter {
    inner: opentelemetry_otlp::SpanExporter,
    /// The one that names the collector. Its value may hold a password.
    variable: String,
    has_failed: AtomicBool,
}

impl SpanExporter for Exporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let outcome = self.inner.export(batch).await;
        match (&outcome, self.has_failed.swap(outcome.is_err(), Relaxed)) {
            (Err(error), false) => {
                let advice = "and OTEL_EXPORTER_OTLP_CERTIFICATE and _HEADERS what it needs";
                tracing::warn!(%error, "dropping spans; {} must name a collector's port for HTTP, {advice}", self.variable);
            }
            (Ok(()), true) => tracing::info!("the collector takes spans again"),
            _ => {}
        }
        outcome
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.inner.set_resource(resource);
    }
}
