//! The claims that workers hold: asks, offers and settlements.

use std::{collections::BTreeMap, time::Duration};

use sendoff_core::{KeptReply, Outcome, RangeSet, Reply, Resolution, Time, store::*};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio_postgres::{Row, types::Json};

use super::{checkpoints::clean, json, row, rows, wire::ranges};
use crate::{operations::Verb, pool::Pool};

/// The columns that [`offer`] reads, of an offer `o`. The caller appends the places that it wants.
const OFFER: &str = "select o.id, o.relay, o.number, o.began_at, o.timeout, o.hold, o.sequences,
    o.positions, o.secrets, o.pasts";

/// A message's earlier attempts, as far as its next one shows them.
#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
struct EarlierAttempts {
    attempts: u32,
    in_doubt: bool,
    replayed_at: Option<i64>,
}

/// An [`AttemptEnd`], as the table `settlements` has it.
#[derive(Default, Deserialize, Serialize)]
struct End {
    outcome: String,
    reason: Option<String>,
    wait: Option<u64>,
    status: Option<u16>,
    reply: Option<Body>,
}

/// A reply's body. One that was cut to nothing must still count as truncated.
#[derive(Deserialize, Serialize)]
#[serde(untagged)]
enum Body {
    Kept(KeptReply),
    Dropped(bool),
}

#[derive(Deserialize)]
struct StoredSettlement {
    offer: OfferId,
    places: Vec<i64>,
    #[serde(flatten)]
    end: End,
}

/// Tokens as `sendoff.settle_claims` and `sendoff.extend_claims` take them.
struct Tokens {
    ids: Vec<OfferId>,
    parts: Json<BTreeMap<OfferId, Vec<Value>>>,
    secrets: Vec<i64>,
}

pub(super) async fn exchange(pool: &Pool, lease: Lease, exchange: &Exchange) -> Result<Exchanged> {
    let Exchange { ready, offer, expire, cursor, serial } = exchange;
    let messages = offer.as_ref().map_or(&[][..], |offer| &offer.messages);
    let column = |field: fn(&OfferedMessage) -> i64| Vec::from_iter(messages.iter().map(field));
    let (sequences, positions) = (column(|it| it.sequence), column(|it| it.position));
    let (secrets, offered) = (column(|it| it.secret), offer.as_ref().map(|it| head(it, *serial)));
    let sql = "select * from sendoff.exchange($1, $2, $3, $4::pg_snapshot, $5, $6, $7, $8, $9)";
    let params = params![
        lease.lane => INT4, lease.token => INT8, ready => BOOL, cursor => TEXT, expire => INT8_ARRAY,
        offered => JSON, sequences => INT8_ARRAY, positions => INT8_ARRAY, secrets => INT8_ARRAY,
    ];
    let row = row(pool, sql, params).await?;
    let settlement = |StoredSettlement { offer, places, end }| Settlement {
        offer,
        places: ranges(places),
        end: end.into(),
    };
    let expiries = expire.iter().zip(row.get::<_, Vec<Option<i64>>>("expiries"));
    let wanted = row.get::<_, Option<i32>>("wanted").map(|wanted| wanted as usize);
    Ok(Exchanged {
        ask: row.get::<_, Option<RelayId>>("asker").zip(wanted),
        settlements: json::<Vec<_>>(&row, "settlements")?.into_iter().map(settlement).collect(),
        cursor: row.get("snapshot"),
        expiries: expiries.filter_map(|(&id, at)| Some((id, Time(at?)))).collect(),
        next_lane: row.get("next_lane"),
    })
}

pub(super) async fn ask(pool: &Pool, ask: Ask<'_>) -> Result<Asked> {
    let sql = format!(
        "{OFFER}, sendoff.bounds(o.open) as places, turn
        from sendoff.ask($1, $2, $3, $4), lateral (select (offer).*) o"
    );
    let wanted = i32::try_from(ask.wanted).unwrap_or(i32::MAX);
    let params = params![ask.relay => INT8, ask.queue => TEXT, wanted => INT4, ask.cursor => INT8];
    let mut asked = Asked { cursor: ask.cursor, ..Asked::default() };
    for row in rows(pool, &sql, params).await? {
        asked.lane = row.get("turn");
        if let Some(number) = row.get("number") {
            asked.cursor = number;
            asked.offers.push(offer(&row)?);
        }
    }
    Ok(asked)
}

/// A lane's offers, with the claims whose outcomes it has not recorded.
pub(super) async fn unrecorded(pool: &Pool, lane: LaneId) -> Result<Vec<Offer>> {
    let sql = format!(
        "{OFFER}, sendoff.bounds(unrecorded) as places
        from sendoff.offers o where lane = $1 and not isempty(unrecorded)"
    );
    rows(pool, &sql, params![lane => INT4]).await?.iter().map(offer).collect()
}

pub(super) async fn extend(
    pool: &Pool,
    by: Holder<'_>,
    tokens: &[Token],
    time: Option<Duration>,
) -> Result<Vec<Token>> {
    let Tokens { ids, parts, secrets } =
        Tokens::new(tokens.iter().map(|&it| (it, &())), |()| json!({}));
    let micros = time.map(|time| time.as_micros() as i64);
    let params = params![
        micros => INT8, by.queues => TEXT_ARRAY, ids => INT8_ARRAY, parts => JSONB, secrets => INT8_ARRAY,
    ];
    let held =
        rows(pool, "select * from sendoff.extend_claims($1, $2, $3, $4, $5)", params).await?;
    Ok(held.iter().flat_map(tokens_of).collect())
}

pub(super) async fn settle(
    pool: &Pool,
    by: Holder<'_>,
    claims: &[(Token, AttemptEnd)],
) -> Result<Settled> {
    let claims = claims.iter().map(|(token, end)| (*token, end));
    let Tokens { ids, parts, secrets } = Tokens::new(claims, |end| json!(End::from(end)));
    let params = params![
        by.relay => INT8, by.queues => TEXT_ARRAY, ids => INT8_ARRAY, parts => JSONB, secrets => INT8_ARRAY,
    ];
    let found =
        rows(pool, "select * from sendoff.settle_claims($1, $2, $3, $4, $5)", params).await?;
    let mut lanes: Vec<_> = found.iter().map(|row| row.get("lane")).collect();
    lanes.dedup();
    Ok(Settled { recorded: found.iter().flat_map(tokens_of).collect(), lanes })
}

impl Tokens {
    /// Makes a part of each run of one offer's claims that have the same `T`.
    fn new<'a, T: PartialEq + 'a>(
        claims: impl Iterator<Item = (Token, &'a T)>,
        describe: impl Fn(&T) -> Value,
    ) -> Self {
        let mut claims: Vec<_> = claims.collect();
        claims.sort_by_key(|(token, _)| (token.offer(), token.place()));
        let (mut parts, mut done) = (BTreeMap::<_, Vec<_>>::new(), 0);
        for run in claims.chunk_by(|a, b| a.0.offer() == b.0.offer() && a.1 == b.1) {
            let mut part = describe(run[0].1);
            part["first"] = (done + 1).into();
            done += run.len();
            part["last"] = done.into();
            parts.entry(run[0].0.offer()).or_default().push(part);
        }
        let secrets = claims.iter().map(|(token, _)| token.secret()).collect();
        Self { ids: parts.keys().copied().collect(), parts: Json(parts), secrets }
    }
}

fn tokens_of(row: &Row) -> impl Iterator<Item = Token> + use<> {
    let offer = row.get("offer");
    row.get::<_, Vec<i64>>("secrets").into_iter().map(move |secret| Token::new(offer, secret))
}

/// What `sendoff.exchange` takes of an offer, besides its lists.
fn head(offer: &Offer, serial: i64) -> Value {
    let past = |AttemptState { attempts, in_doubt, first_attempt, replayed, .. }| EarlierAttempts {
        attempts,
        in_doubt,
        replayed_at: first_attempt.filter(|_| replayed).map(|at| at.0),
    };
    let pasts = offer.messages.iter().map(|it| past(it.past)).enumerate();
    let pasts: BTreeMap<_, _> =
        pasts.filter(|(_, past)| *past != EarlierAttempts::default()).collect();
    json!({
        "id": offer.id,
        "serial": serial,
        "relay": offer.relay,
        "began_at": offer.began.0,
        "timeout": offer.timeout.as_micros() as i64,
        "hold": offer.hold,
        "pasts": pasts,
    })
}

/// Reads the columns of [`OFFER`], and keeps the messages at `places`.
fn offer(row: &Row) -> Result<Offer> {
    let list = |column| row.get::<_, Vec<i64>>(column);
    let (sequences, positions, secrets) = (list("sequences"), list("positions"), list("secrets"));
    let (pasts, places): (BTreeMap<usize, EarlierAttempts>, RangeSet) =
        (json(row, "pasts")?, ranges(list("places")));
    let message = |index: usize| {
        let EarlierAttempts { attempts, in_doubt, replayed_at } =
            pasts.get(&index).copied().unwrap_or_default();
        let (first_attempt, replayed) = (replayed_at.map(Time), replayed_at.is_some());
        OfferedMessage {
            sequence: sequences[index],
            position: positions[index],
            secret: secrets[index],
            past: AttemptState {
                attempts,
                in_doubt,
                first_attempt,
                replayed,
                ..Default::default()
            },
        }
    };
    Ok(Offer {
        id: row.get("id"),
        relay: row.get("relay"),
        began: Time(row.get("began_at")),
        timeout: Duration::from_micros(row.get::<_, i64>("timeout").cast_unsigned()),
        hold: row.get("hold"),
        messages: places.iter().map(|place| message(place as usize - 1)).collect(),
    })
}

impl From<&AttemptEnd> for End {
    fn from(end: &AttemptEnd) -> Self {
        let named = |outcome: &str| Self { outcome: outcome.into(), ..Self::default() };
        let AttemptEnd::Sent(outcome, reply) = end else {
            return named(match end {
                AttemptEnd::Released => "released",
                AttemptEnd::TimedOut => "timed_out",
                AttemptEnd::Resolved(resolution) => Verb::Resolve(*resolution).name(),
                _ => "abandoned",
            });
        };
        let (name, wait) = match outcome {
            Outcome::Throttled(_, wait) => ("throttled", Some(wait)),
            Outcome::Deferred(_, wait) => ("deferred", Some(wait)),
            Outcome::Snoozed(wait) | Outcome::Postponed(_, wait) => (outcome.name(), Some(wait)),
            _ => (outcome.name(), None),
        };
        Self {
            reason: outcome.reason().map(clean),
            wait: wait
                .map(|wait| *wait.min(&sendoff_core::MAX_DURATION))
                .map(|it| it.as_micros() as u64),
            status: reply.status(),
            reply: reply
                .kept()
                .cloned()
                .map(Body::Kept)
                .or(reply.is_truncated().then_some(Body::Dropped(true))),
            ..named(name)
        }
    }
}

impl From<End> for AttemptEnd {
    fn from(End { outcome, reason, wait, status, reply }: End) -> Self {
        let (why, wait) = (reason.unwrap_or_default(), Duration::from_micros(wait.unwrap_or(0)));
        let outcome = match &*outcome {
            "released" => return Self::Released,
            "timed_out" => return Self::TimedOut,
            "abandoned" => return Self::Abandoned("the relay stopped before there was an answer"),
            "resolve_delivered" => return Self::Resolved(Resolution::Delivered),
            "resolve_retry" => return Self::Resolved(Resolution::Retry),
            "resolve_dead" => return Self::Resolved(Resolution::Dead),
            "delivered" => Outcome::Delivered,
            "failed" => Outcome::Failed(why),
            "throttled" => Outcome::Throttled(why, wait),
            "deferred" => Outcome::Deferred(why, wait),
            "rejected" => Outcome::Rejected(why),
            "snoozed" => Outcome::Snoozed(wait),
            "postponed" => Outcome::Postponed(why, wait),
            "discarded" => Outcome::Discarded(why),
            _ => Outcome::Unknown(why),
        };
        let bare = status.map(Reply::http).unwrap_or_default();
        let reply = match reply {
            None => bare,
            Some(Body::Dropped(_)) => bare.truncated(),
            Some(Body::Kept(KeptReply { body, content_type, truncated, .. })) => {
                let bare = if truncated { bare.truncated() } else { bare };
                bare.with_body(body, content_type.as_deref())
            }
        };
        Self::Sent(outcome, reply)
    }
}
