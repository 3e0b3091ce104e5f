//! Sends spans to an OpenTelemetry collector, if its standard variables name one.

use std::time::Duration;

use anyhow::{Result, ensure};
use millrace_engine::{host, trace};
use opentelemetry::trace::TracerProvider;
use opentelemetry::{Key, KeyValue};
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::SdkTracerProvider;

/// A collector that is down must not hold up a stop.
const LAST_EXPORT: Duration = Duration::from_secs(1);

/// Sends the last spans when it is dropped.
pub struct Exporting(SdkTracerProvider);

impl Drop for Exporting {
    fn drop(&mut self) {
        // A failure has been logged.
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
    let is_url = reqwest::Url::parse(&endpoint).is_ok_and(|url| matches!(url.scheme(), "http" | "https"));
    ensure!(is_url, "{name} must be a URL, as in http://collector:4318");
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
    let exporter = SpanExporter::builder().with_http().build()?;
    Ok(SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter).build())
}
