//! Which messages each producer writes.

use std::collections::HashMap;

use fastrand::Rng;

use crate::{
    ledger::Ledger,
    message::{FLOODING, Message, SECOND, TENANTS, Topic, now_micros, padding},
    producer::{CANCELLER, FLOODER, OLD_PRODUCERS, OPERATOR, PRODUCERS},
};

const KEYS_EACH: usize = 25;

/// Makes up a producer's next message, and enters it in the ledger.
pub(crate) fn compose(
    ledger: &mut Ledger,
    producer: usize,
    random: &mut Rng,
    last_of_key: &HashMap<usize, usize>,
) -> Message {
    let is_old = producer < OLD_PRODUCERS;
    let special = match (producer, random.u8(..100)) {
        (OPERATOR, _) => random.choice([Topic::Untouched, Topic::Discarded, Topic::Erased]),
        (CANCELLER | FLOODER, _) => Some(Topic::One),
        _ if is_old => None,
        (_, 0..13) => Some(Topic::Moving),
        (_, 13..18) => Some(Topic::Invoice),
        (_, 18) => Some(Topic::Expiring),
        _ => None,
    };
    // Only the regular producers use keys, since a fault's producer forgets them when it ends.
    let keyed = special.is_none() && producer < PRODUCERS && random.f64() < 0.7;
    let key = keyed.then(|| producer * KEYS_EACH + random.usize(..KEYS_EACH));
    let timer = special.is_none() && random.f64() < if keyed { 0.005 } else { 0.15 };
    // Within a key, and among idempotency keys, the topic stays the same.
    let for_many = !is_old && key.map_or(timer && random.bool(), |key| key.is_multiple_of(3));
    let topic = special.unwrap_or(if for_many { Topic::Many } else { Topic::One });
    // Keys and idempotency keys are scoped to a tenant, so the tenant follows the key or the producer.
    let tenant = match producer {
        FLOODER => FLOODING,
        _ if is_old => None,
        _ => TENANTS[key.unwrap_or(producer) % TENANTS.len()],
    };
    let wait = match producer {
        CANCELLER => Some(60 * SECOND),
        _ => timer.then(|| random.i64(0..3 * SECOND)),
    };
    let life = match topic {
        Topic::Expiring => Some(random.i64(0..3 * SECOND)),
        _ => (!is_old && random.f64() < 0.05).then_some(3600 * SECOND),
    };
    let number = ledger.open(topic, tenant);
    Message {
        number,
        key,
        previous: key.and_then(|key| last_of_key.get(&key).copied()),
        due: wait.map(|wait| now_micros() + wait),
        expires: life.map(|life| now_micros() + life),
        topic,
        tenant: tenant.map(String::from),
        padding: padding(number),
    }
}
