//! Gives each attempt a span, if the relay has a tracer.

use std::{iter, pin::Pin, sync::Arc, time::Duration};

use async_trait::async_trait;
use sendoff_core::{Coverage, Delivery, Destination, Outcome, Reply};
use sendoff_relay::Endpoint;

/// Begins an attempt's span. If that is sampled, returns its `traceparent` and a way to end it.
pub(crate) type Tracer = Arc<dyn Fn(&Delivery) -> Option<(String, EndSpan)> + Send + Sync>;

/// If this is dropped uncalled, as at a timeout, the span ends with an unknown outcome.
pub(crate) type EndSpan = Box<dyn FnOnce(&Outcome) + Send>;

pub(super) fn traced(endpoint: Endpoint, tracer: Option<Tracer>) -> Endpoint {
    let Some(tracer) = tracer else { return endpoint };
    Endpoint { destination: Arc::new(Traced(endpoint.destination, tracer)), ..endpoint }
}

struct Traced(Arc<dyn Destination>, Tracer);

#[async_trait]
impl Destination for Traced {
    async fn send(&self, batch: &[Delivery]) -> Vec<Outcome> {
        self.send_with_replies(batch, &mut Vec::new()).await
    }

    fn send_with_replies<'a>(
        &'a self,
        batch: &'a [Delivery],
        replies: &'a mut Vec<Reply>,
    ) -> Pin<Box<dyn Future<Output = Vec<Outcome>> + Send + 'a>> {
        Box::pin(async move {
            let spans: Vec<_> = batch.iter().map(&*self.1).collect();
            if spans.iter().all(Option::is_none) {
                return self.0.send_with_replies(batch, replies).await;
            }
            let mut batch = batch.to_vec();
            for (delivery, span) in iter::zip(&mut batch, &spans) {
                delivery.traceparent = span.as_ref().map(|(traceparent, _)| traceparent.clone());
            }
            let outcomes = self.0.send_with_replies(&batch, replies).await;
            for (span, outcome) in
                iter::zip(spans, &outcomes).filter(|_| outcomes.len() == batch.len())
            {
                span.into_iter().for_each(|(_, end)| end(outcome));
            }
            outcomes
        })
    }

    fn max_batch(&self) -> usize {
        self.0.max_batch()
    }

    fn time_limit(&self, timeout: Duration) -> Duration {
        self.0.time_limit(timeout)
    }

    fn connects_for_each_attempt(&self) -> bool {
        self.0.connects_for_each_attempt()
    }

    fn async_on(&self) -> &[u16] {
        self.0.async_on()
    }

    fn coverage(&self) -> Option<Coverage> {
        self.0.coverage()
    }

    async fn check(&self) -> Result<(), String> {
        self.0.check().await
    }
}
