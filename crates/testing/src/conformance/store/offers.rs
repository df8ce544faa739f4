//! The claims that workers hold: asks, offers and settlements.

use std::{collections::BTreeMap, time::Duration};

use sendoff_core::{Outcome, Reply, Time, store::*};

use super::{
    PATIENCE,
    env::{Env, Q, refused, same, some, until},
};
use crate::conformance::{Checked, Verdict};

const ANYONE: Holder<'static> = Holder { relay: None, queues: None };

/// An offer of three new messages, which is yet to be written, and its tokens.
async fn offer(env: &mut Env, timeout: Duration) -> Checked<(Offer, Vec<Token>)> {
    if let Err(why) = env.relay.extend(ANYONE, &[], None).await {
        return Err(Verdict::NotApplicable(why.to_string()));
    }
    let offered = |(place, Entry { sequence, position, .. })| {
        let past = AttemptState { attempts: place as u32 - 1, ..AttemptState::default() };
        OfferedMessage { sequence, position, secret: fastrand::i64(..) << 16 | place, past }
    };
    let messages: Vec<_> =
        (1_i64..).zip(env.produce_keyed(&[None; 3]).await?).map(offered).collect();
    let id = fastrand::i64(..);
    let tokens = messages.iter().map(|it| Token::new(id, it.secret)).collect();
    Ok((Offer { id, relay: None, began: Time(1), timeout, hold: true, messages }, tokens))
}

fn writing(offer: &Offer) -> Exchange {
    Exchange { offer: Some(offer.clone()), serial: 1, ..Exchange::default() }
}

/// The end of each claim that has one, by its place.
fn ends(exchanged: &Exchanged) -> Vec<(i64, AttemptEnd)> {
    let each =
        exchanged.settlements.iter().flat_map(|it| it.places.iter().map(|at| (at, it.end.clone())));
    BTreeMap::from_iter(each).into_iter().collect()
}

/// The token, sequence and earlier attempts of each claim.
fn claims(offers: &[Offer]) -> Vec<(Token, Sequence, u32)> {
    let claim =
        |id, it: &OfferedMessage| (Token::new(id, it.secret), it.sequence, it.past.attempts);
    offers
        .iter()
        .flat_map(|offer| offer.messages.iter().map(move |it| claim(offer.id, it)))
        .collect()
}

pub(super) async fn asks(mut env: Env) -> Checked {
    let (mut offer, _) = offer(&mut env, PATIENCE).await?;
    let (asker, lease) = (env.rival().await?, env.lane.lease);
    let ask = Ask { relay: asker.info.id, queue: Q, wanted: 2, cursor: 0 };
    let ready = Exchange { ready: Some(true), ..Exchange::default() };
    same("the ask before any is made", env.relay.exchange(lease, &ready).await?.ask, None)?;
    same("the lane that should see an ask", asker.ask(ask).await?.lane, Some(lease.lane))?;
    same("the ask", env.relay.exchange(lease, &ready).await?.ask, Some((ask.relay, 2)))?;

    offer.relay = Some(ask.relay);
    let write = Exchange { ready: Some(true), ..writing(&offer) };
    let wrong = Lease { token: lease.token ^ 1, ..lease };
    refused("exchange without the token", env.relay.exchange(wrong, &write).await)?;
    // The second is a repeat after a lost reply.
    for _ in 0..2 {
        let exchanged = env.relay.exchange(lease, &write).await?;
        same("the ask after an offer", exchanged.ask, None)?;
        same("what exceeds the ask", ends(&exchanged), [(3, AttemptEnd::Released)])?;
    }
    let asked = asker.ask(ask).await?;
    let positions: Vec<_> = offer.messages.iter().map(|it| it.position).collect();
    same("the claims that are offered", &claims(&asked.offers)[..], &claims(&[offer])[..2])?;
    let again = asker.ask(Ask { cursor: asked.cursor, ..ask }).await?;
    same("the offers after the cursor", again.offers.len(), 0)?;
    let loaded = env.relay.load(lease, &positions).await?.into_iter().map(|it| it.envelope);
    same(
        "the messages that another relay reads",
        asker.read(&positions).await?,
        Vec::from_iter(loaded),
    )
}

pub(super) async fn settlements(mut env: Env) -> Checked {
    let (offer, tokens) = offer(&mut env, PATIENCE).await?;
    let (worker, lease) = (env.rival().await?, env.lane.lease);
    let cursor = Some(env.relay.exchange(lease, &writing(&offer)).await?.cursor);
    let reply = Reply::http(200).with_body(&b"[1]"[..], Some("a/b"));
    let delivered = AttemptEnd::Sent(Outcome::Delivered, reply);
    let deferred = AttemptEnd::from(Outcome::Deferred("busy".into(), Duration::from_secs(7)));

    let other_queues = ["other".to_owned()];
    let confined = Holder { queues: Some(&other_queues), ..ANYONE };
    for (by, token) in [(ANYONE, Token(tokens[0].0 ^ 1 << 20)), (confined, tokens[0])] {
        same("a claim that a stranger extends", worker.extend(by, &[token], None).await?.len(), 0)?;
        let settled = worker.settle(by, &[(token, deferred.clone())]).await?;
        same("a claim that a stranger settles", settled.recorded.len(), 0)?;
    }
    let given = [(tokens[0], delivered.clone()), (tokens[1], deferred.clone())];
    let mut settled = worker.settle(ANYONE, &given).await?;
    settled.recorded.sort_by_key(|token| token.place());
    same("the claims that are settled", &settled.recorded[..], &tokens[..2])?;
    same("the lanes to tell", settled.lanes, [lease.lane])?;
    let again = worker.settle(ANYONE, &[(tokens[0], deferred.clone())]).await?;
    same("a claim that is settled twice", again.recorded.len(), 0)?;
    same("the claims that are held", worker.extend(ANYONE, &tokens, None).await?, [tokens[2]])?;
    let read = env.relay.exchange(lease, &Exchange { cursor, ..Exchange::default() }).await?;
    same("the settlements", ends(&read), [(1, delivered), (2, deferred)])
}

pub(super) async fn claims_run_out(mut env: Env) -> Checked {
    let (offer, tokens) = offer(&mut env, Duration::from_millis(1)).await?;
    let lease = env.lane.lease;
    env.relay.exchange(lease, &writing(&offer)).await?;
    let held = env.relay.extend(ANYONE, &tokens[1..2], Some(PATIENCE * 2)).await?;
    same("a claim that no lane has expired", held, [tokens[1]])?;
    let expire = Exchange { expire: vec![offer.id], ..Exchange::default() };
    let exchanged = until("claims to run out", async || {
        Ok(Some(env.relay.exchange(lease, &expire).await?).filter(|it| !it.settlements.is_empty()))
    })
    .await?;
    same("the claims that run out", ends(&exchanged), [1, 3].map(|at| (at, AttemptEnd::TimedOut)))?;
    same("the offers that have an open claim", exchanged.expiries.len(), 1)?;
    same("the claims that are held", env.relay.extend(ANYONE, &tokens, None).await?, [tokens[1]])
}

pub(super) async fn offers_outlast_their_owner(mut env: Env) -> Checked {
    let (offer, tokens) = offer(&mut env, PATIENCE).await?;
    env.lane.cursor.claimed = offer.messages.iter().map(|it| it.sequence).collect();
    env.settle(&[], Changes::default()).await?;
    env.relay.exchange(env.lane.lease, &writing(&offer)).await?;
    let released = [0, 1].map(|at| (tokens[at], AttemptEnd::Released));
    env.relay.settle(ANYONE, &released).await?;
    let closed = [(offer.id, [1].into_iter().collect())].into();
    env.settle(&[], Changes { closed, ..Changes::default() }).await?;
    env.relay.leave(env.relay.info.id).await?;

    let heir = env.rival().await?;
    let lease = heir.take_free(env.lane.lease.lane).await?;
    let adopted = heir.resume_lane(lease).await?.offers;
    let Offer { began, timeout, hold, .. } = *some("the offer", adopted.first())?;
    same("its settings", (began, timeout, hold), (offer.began, offer.timeout, offer.hold))?;
    same(
        "the claims that no checkpoint has closed",
        &claims(&adopted)[..],
        &claims(&[offer])[1..],
    )?;
    let read = ends(&heir.exchange(lease, &Exchange::default()).await?);
    same("the last settlement", read.last(), Some(&(2, AttemptEnd::Released)))?;
    same("the claims that are held", heir.extend(ANYONE, &tokens, None).await?, [tokens[2]])
}
