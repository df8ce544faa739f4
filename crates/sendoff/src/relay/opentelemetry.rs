//! An attempt's OpenTelemetry span, in the trace of whoever enqueued the message.

use opentelemetry::{
    Context, KeyValue,
    trace::{
        Link, Span, SpanBuilder, SpanContext, SpanId, SpanKind, Status, TraceContextExt,
        TraceFlags, TraceId, TraceState, Tracer,
    },
};
use sendoff_core::{Delivery, Outcome, family};

use super::traced::EndSpan;

pub(super) fn begin(
    tracer: &impl Tracer<Span: Send + 'static>,
    Delivery { envelope, queue, .. }: &Delivery,
) -> Option<(String, EndSpan)> {
    // Backends group spans by name, so the queues that are made at run time share one.
    let name = family(queue).map_or(["deliver ", queue, ""], |family| ["deliver ", family, "*"]);
    let mut builder = SpanBuilder::from_name(name.concat()).with_kind(SpanKind::Consumer);
    let mut parent = Context::new();
    if let Some(producer) =
        envelope.metadata.get("traceparent").and_then(|text| parse_traceparent(text))
    {
        builder = builder.with_links(vec![Link::with_context(producer.clone())]);
        parent = parent.with_remote_span_context(producer);
    }
    let mut span = Some(tracer.build_with_context(builder, &parent)).filter(Span::is_recording)?;
    span.set_attributes([
        KeyValue::new("messaging.system", "sendoff"),
        KeyValue::new("messaging.operation.name", "deliver"),
        KeyValue::new("messaging.operation.type", "process"),
        KeyValue::new("messaging.destination.name", queue.clone()),
        KeyValue::new("messaging.message.id", envelope.id.clone()),
        KeyValue::new("sendoff.topic", envelope.topic.clone()),
        KeyValue::new("sendoff.attempt", i64::from(envelope.attempts) + 1),
    ]);
    let traceparent = traceparent(span.span_context());
    let attempt = Attempt { span, outcome: "unknown" };
    Some((traceparent, Box::new(|outcome| attempt.end(outcome))))
}

/// Ends its span when it is dropped.
struct Attempt<S: Span> {
    span: S,
    /// Only the outcome's name is exported, since its reason can quote a payload.
    outcome: &'static str,
}

impl<S: Span> Attempt<S> {
    fn end(mut self, outcome: &Outcome) {
        self.outcome = outcome.name();
    }
}

impl<S: Span> Drop for Attempt<S> {
    fn drop(&mut self) {
        self.span.set_attribute(KeyValue::new("sendoff.outcome", self.outcome));
        if matches!(self.outcome, "failed" | "rejected" | "unknown") {
            self.span.set_attribute(KeyValue::new("error.type", self.outcome));
            self.span.set_status(Status::error(self.outcome));
        }
        self.span.end();
    }
}

fn traceparent(span: &SpanContext) -> String {
    format!("00-{}-{}-{:02x}", span.trace_id(), span.span_id(), span.trace_flags())
}

/// Reads a W3C `traceparent`. The `tracestate` beside it is free text, and so is not exported.
pub fn parse_traceparent(text: &str) -> Option<SpanContext> {
    let mut fields = text.trim().split('-');
    let mut hex = |digits| {
        let lower = |field: &&str| field.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'));
        let field = fields.next().filter(|field| field.len() == digits).filter(lower)?;
        u128::from_str_radix(field, 16).ok()
    };
    let (version, trace, span, flags) = (hex(2)?, hex(32)?, hex(16)?, hex(2)?);
    let (trace, span) = (TraceId::from(trace), SpanId::from(span as u64));
    let flags = TraceFlags::new(flags as u8) & TraceFlags::SAMPLED;
    let context = SpanContext::new(trace, span, flags, true, TraceState::NONE);
    // Only a later version may have more fields.
    let known = version != 0xff && (version > 0 || fields.next().is_none());
    (known && context.is_valid()).then_some(context)
}
