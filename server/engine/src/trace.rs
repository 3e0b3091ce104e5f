//! Owns a request's OpenTelemetry spans. They hold names, counts and times, and never what a client sent or an error's
//! message, which may quote that.
//!
//! Until a tracer is installed, each function here is one branch.

use std::collections::HashMap;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::OnceLock;
use std::time::{Duration, Instant, SystemTime};

use opentelemetry::Context;
pub use opentelemetry::KeyValue;
use opentelemetry::propagation::{Extractor, TextMapPropagator};
use opentelemetry::trace::{Span as _, SpanBuilder, SpanKind, SpanRef, Status, TraceContextExt, TraceId};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracer;
use parking_lot::Mutex;

use crate::error::Code;

const PARENT: &str = "traceparent";

static TRACER: OnceLock<SdkTracer> = OnceLock::new();

/// Only the first call has an effect.
pub fn install(tracer: SdkTracer) {
    TRACER.get_or_init(|| tracer);
}

/// When a request was queued, and when its run began. `queued` is cleared once the spans are recorded.
#[derive(Default)]
struct Progress {
    queued: Option<Instant>,
    began: Option<Instant>,
}

/// A request's span, or nothing if the request is not traced. It ends with its last clone at the latest.
#[derive(Clone, Default)]
pub struct Span(Option<Context>);

impl Span {
    /// Begins a request. It joins the trace that its headers name.
    pub fn of_request<'a>(header: impl Fn(&str) -> Option<&'a str>) -> Self {
        let Some(tracer) = TRACER.get() else { return Self(None) };
        let headers = [PARENT, "tracestate"].into_iter().filter_map(|name| Some((name.into(), header(name)?.into())));
        Self::begin(tracer, &extract(&HashMap::<String, String>::from_iter(headers)))
    }

    /// Begins one of the requests that a stream carries.
    pub fn child(&self) -> Self {
        TRACER.get().zip(self.0.as_ref()).map_or(Self(None), |(tracer, parent)| Self::begin(tracer, parent))
    }

    fn begin(tracer: &SdkTracer, parent: &Context) -> Self {
        let span = SpanBuilder::from_name("request").with_kind(SpanKind::Server).start_with_context(tracer, parent);
        Self(span.is_recording().then(|| Context::new().with_span(span).with_value(Mutex::new(Progress::default()))))
    }

    /// Another node's span.
    pub(crate) fn remote(traceparent: &str) -> Self {
        Self(TRACER.get().map(|_| extract(&HashMap::from([(PARENT.to_owned(), traceparent.to_owned())]))))
    }

    /// What another node needs for [`Self::remote`].
    pub(crate) fn traceparent(&self) -> Option<String> {
        let (context, mut headers) = (self.0.as_ref()?, HashMap::new());
        TraceContextPropagator::new().inject_context(context, &mut headers);
        headers.remove(PARENT)
    }

    /// The one that is [around](Self::around) the caller.
    pub fn current() -> Self {
        Self(TRACER.get().map(|_| Context::current()).filter(Context::has_active_span))
    }

    pub fn around<F: Future>(&self, mut work: Pin<&mut F>) -> impl Future<Output = F::Output> {
        poll_fn(move |task| {
            let _current = self.0.clone().map(Context::attach);
            work.as_mut().poll(task)
        })
    }

    fn span(&self) -> Option<SpanRef<'_>> {
        self.0.as_ref().map(Context::span)
    }

    pub fn trace_id(&self) -> Option<TraceId> {
        self.span().map(|span| span.span_context().trace_id())
    }

    pub fn name(&self, name: impl FnOnce() -> String) {
        self.span().inspect(|span| span.update_name(name()));
    }

    pub fn describe<A: IntoIterator<Item = KeyValue>>(&self, attributes: impl FnOnce() -> A) {
        self.span().inspect(|span| span.set_attributes(attributes()));
    }

    /// As the conventions have it, only the server's own faults are errors.
    pub fn note_failure(&self, code: Code) {
        self.describe(|| [KeyValue::new("error.type", code.name())]);
        self.span().filter(|_| code.status() >= 500).inspect(|span| span.set_status(Status::error("")));
    }

    pub fn end(&self) {
        self.span().inspect(|span| span.end());
    }

    fn progress(&self) -> Option<&Mutex<Progress>> {
        self.0.as_ref()?.get()
    }

    pub(crate) fn note_queued(&self, at: Instant) {
        self.progress().inspect(|progress| progress.lock().queued = Some(at));
    }

    /// Of several runs, the first counts.
    pub(crate) fn note_run_began(&self) {
        self.progress().inspect(|progress| _ = progress.lock().began.get_or_insert_with(Instant::now));
    }

    /// Adds the spans `queue` and `run`, for a run that has just ended.
    pub(crate) fn record_run<A>(&self, [queued, ran]: [Duration; 2], attributes: impl Fn() -> A)
    where
        A: IntoIterator<Item = KeyValue>,
    {
        self.progress().inspect(|progress| progress.lock().queued = None);
        self.add_children(queued, Some(ran), attributes);
    }

    /// Adds those of the two that a request had reached when it failed, or its client left.
    pub fn record_stop<A: IntoIterator<Item = KeyValue>>(&self, attributes: impl Fn() -> A) {
        let Some(progress) = self.progress() else { return };
        let Progress { queued: Some(queued), began } = std::mem::take(&mut *progress.lock()) else { return };
        let now = Instant::now();
        self.add_children(began.unwrap_or(now) - queued, began.map(|began| now - began), attributes);
    }

    fn add_children<A>(&self, queued: Duration, ran: Option<Duration>, attributes: impl Fn() -> A)
    where
        A: IntoIterator<Item = KeyValue>,
    {
        let Some((tracer, parent)) = TRACER.get().zip(self.0.as_ref()) else { return };
        let now = SystemTime::now();
        let began = now - ran.unwrap_or_default();
        for (name, start, end) in [("queue", began - queued, began)].into_iter().chain(ran.map(|_| ("run", began, now)))
        {
            let span = SpanBuilder::from_name(name).with_start_time(start).with_attributes(attributes());
            span.start_with_context(tracer, parent).end_with_timestamp(end);
        }
    }
}

/// Records one rank's part, which has just ended, in the traces of the requests that other nodes took.
pub(crate) fn record_rank(traceparents: &[String], rank: usize, arrived: Instant, ran: Duration) {
    for parent in traceparents {
        let times = [arrived.elapsed().saturating_sub(ran), ran];
        Span::remote(parent).record_run(times, || [KeyValue::new("millrace.rank", rank as i64)]);
    }
}

fn extract(headers: &dyn Extractor) -> Context {
    TraceContextPropagator::new().extract_with_context(&Context::new(), headers)
}
