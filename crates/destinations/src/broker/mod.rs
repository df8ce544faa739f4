//! What the brokers share. `docs/brokers.md` describes what a consumer sees.
//!
//! Each broker has a module with its `Options`, and [`Brokers`] turns those into destinations.

// A build with only some of the brokers leaves parts of this module unused.
#![cfg_attr(not(feature = "full"), allow(dead_code, unused_imports))]

mod address;
mod certificates;
mod closer;
mod destination;
mod error;
pub(crate) mod headers;
mod names;
mod outgoing;
mod pool;

use std::{any::Any, num::NonZeroU32, sync::Arc};

use sendoff_core::Destination;

pub use self::{
    address::{Hidden, Login, Url},
    certificates::Certificates,
    error::Error,
};
pub(crate) use self::{
    certificates::Tls,
    closer::Closer,
    destination::{Publisher, Server},
    outgoing::{Outgoing, digest, explain},
};
use self::{destination::Broker, pool::Pool};
pub use crate::template::Template;
use crate::tls::Trust;

/// The `concurrency` that a queue needs to keep NATS, RabbitMQ, Redis or Kafka busy. It is high
/// because a message stays in flight until it is stored, and brokers store many at a time.
pub const CONCURRENCY: NonZeroU32 = NonZeroU32::new(2048).unwrap();

/// Makes broker destinations. Those with the same address and login share connections.
///
/// Nothing is connected until a destination is first used.
#[derive(Default)]
pub struct Brokers {
    trust: Trust,
    /// A [`Pool`] for each distinct [`Server`].
    pools: Vec<Arc<dyn Any + Send + Sync>>,
}

impl Brokers {
    pub(crate) fn add<P: Publisher>(
        &mut self,
        server: P::Server,
        publisher: P,
    ) -> Arc<dyn Destination> {
        let mut pools = self.pools.iter().filter_map(|pool| pool.clone().downcast().ok());
        let pool = pools.find(|pool: &Arc<Pool<P::Server>>| *pool.server == server);
        let pool = pool.unwrap_or_else(|| {
            let pool = Arc::new(Pool::new(server));
            self.pools.push(pool.clone());
            pool
        });
        Arc::new(Broker::new(pool, publisher))
    }
}
