//! The HTTP receiver. It checks each request on arrival, and then chooses its reply at random.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpListener, time::sleep};

use crate::{
    relays::TIMEOUT,
    request::{Checked, check},
    world::{World, lock},
};

/// How the receiver treats every request, or every request of one tenant, while it is in trouble.
#[derive(Clone, Copy)]
pub(crate) enum Outage {
    Refusing,
    Throttling,
    Hanging,
    HangingUp,
    Slow,
}

impl Outage {
    pub(crate) const ALL: [Self; 5] =
        [Self::Refusing, Self::Throttling, Self::Hanging, Self::HangingUp, Self::Slow];
}

pub(crate) async fn serve(
    world: Arc<World>,
    listener: TcpListener,
    mut random: fastrand::Rng,
) -> Result<()> {
    loop {
        let (stream, _) = listener.accept().await?;
        stream.set_nodelay(true)?;
        let (world, random) = (world.clone(), std::sync::Mutex::new(random.fork()));
        let service =
            service_fn(move |request| answer(world.clone(), request, lock(&random).f64()));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

async fn answer(
    world: Arc<World>,
    request: Request<Incoming>,
    roll: f64,
) -> Result<Response<Empty<Bytes>>> {
    let (head, body) = request.into_parts();
    let body = body.collect().await?.to_bytes();
    let Checked { tenant, is_refused, accept } = check(&world, &head, &body)
        .inspect_err(|error| world.ledger().violate(format!("{error:#}")))?;

    let of_tenant = lock(&world.tenant_outages).get(&tenant).copied();
    let (reply, outage) = (Response::builder(), lock(&world.outage).or(of_tenant));
    let reply = match outage {
        _ if is_refused => reply.status(500),
        Some(Outage::Refusing) => reply.status(503),
        Some(Outage::Throttling) => reply.status(429).header("retry-after", "1"),
        Some(Outage::Hanging) => std::future::pending().await,
        Some(Outage::HangingUp) => bail!("hung up"),
        None if roll > 0.99 => reply.status(500),
        None | Some(Outage::Slow) => {
            if outage.is_some() {
                sleep(TIMEOUT / 4).await;
            } else if roll < 0.0002 {
                sleep(TIMEOUT * 2).await;
            } else if roll < 0.01 {
                sleep(Duration::from_secs_f64(roll * 30.0)).await;
            }
            accept(&mut world.ledger());
            reply.status(204)
        }
    };
    Ok(reply.body(Empty::new())?)
}
