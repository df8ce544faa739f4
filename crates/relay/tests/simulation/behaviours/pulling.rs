//! Workers that pull, and a caller's own loop.

use std::sync::Arc;

use futures_util::FutureExt;
use sendoff_core::{Limit, OnUnknown, Outcome, Policy, Retry, State};
use sendoff_relay::pull::{Claim, Refused, Source, Token};
use tokio::time::{Instant, sleep, timeout};

use super::{attempts, n, secs, simulate, world};
use crate::{
    ms,
    receiver::Reply,
    workers::serving,
    world::{Process, World},
};

fn pulling(world: &Arc<World>) -> (Source, Process) {
    let source = Source::new();
    let relay = world.spawn(&["q"], |relay, stop| relay.pull("q", &source).run(stop.map(drop)));
    (source, relay)
}

fn start(policy: Policy) -> (Arc<World>, Source, Process) {
    let world = world(policy, |_, _| Reply::delivered(1));
    let (source, relay) = pulling(&world);
    (world, source, relay)
}

async fn one(source: &Source) -> Claim {
    source.claim(1, secs(20)).await.pop().expect("a message")
}

async fn assert_refused(source: &Source, token: Token) {
    let answers = [
        source.extend(token, secs(1)),
        source.deliver(token).await,
        source.retry(token, "why").await,
        source.dead_letter(token, "why").await,
        source.release(token).await,
    ];
    assert_eq!(answers, [Err(Refused::NotHeld); 5]);
}

#[test]
fn each_outcome_is_recorded_promptly_and_a_token_is_good_once() {
    simulate(|| async {
        let retry = Retry { max_snoozes: 0, ..attempts(5) };
        let (world, source, _relay) = start(policy! { retry });
        let ids = world.fill("q", Some("k"), "", 3);
        let status = |at: usize| world.store.status("q", &ids[at]).unwrap();

        let claims = source.claim(10, secs(1)).await;
        assert_eq!(claims.len(), 1, "one message of a key at a time");
        assert_refused(&source, Token(claims[0].token.0 ^ 1)).await;
        source.release(claims[0].token).await.unwrap();
        sleep(ms(10)).await;
        assert_eq!((status(0).state, status(0).past), (State::Pending, Default::default()));
        assert_refused(&source, claims[0].token).await;

        source.retry(one(&source).await.token, "busy").await.unwrap();
        sleep(ms(10)).await;
        assert_eq!((status(0).state, status(0).past.attempts), (State::Retrying, 1));
        assert!(source.claim(1, ms(700)).await.is_empty(), "the backoff holds the key");
        let (claim, began) = (one(&source).await, Instant::now());
        source.deliver(claim.token).await.unwrap();
        assert!(began.elapsed() < ms(10));
        sleep(ms(10)).await;
        assert_eq!(status(0).state, State::Delivered);
        assert_refused(&source, claim.token).await;

        source.dead_letter(one(&source).await.token, "bad").await.unwrap();
        sleep(ms(10)).await;
        assert_eq!((status(1).state, status(1).reason), (State::Dead, Some("bad".into())));
        assert!(source.claim(1, secs(5)).await.is_empty());
    });
}

#[test]
fn a_claim_expires_unless_it_is_extended() {
    simulate(|| async {
        let (world, source, _relay) = start(policy! { timeout: secs(2) });
        world.fill("q", None, "", 1);
        let first = one(&source).await;
        source.extend(first.token, secs(10)).unwrap();
        assert!(source.claim(1, secs(9)).await.is_empty());
        let second = one(&source).await;
        assert_eq!(second.delivery.envelope.attempts, 1);
        assert_refused(&source, first.token).await;
        source.deliver(second.token).await.unwrap();

        let (world, source, _relay) = start(policy! { on_unknown: OnUnknown::Hold });
        world.fill("q", None, "", 1);
        let claim = one(&source).await;
        world.reach("q", State::Unknown, 1, secs(31)).await;
        assert_refused(&source, claim.token).await;
        assert!(source.claim(1, secs(60)).await.is_empty());
    });
}

#[test]
fn a_claim_outlasts_its_relay_and_keeps_its_key_and_its_slot() {
    simulate(|| async {
        let policy = policy! { concurrency: n(2), on_unknown: OnUnknown::Hold };
        let (world, source, relay) = start(policy);
        let ids =
            [Some("k"), None, Some("k"), None].map(|key| world.fill("q", key, "", 1).remove(0));
        let claims = source.claim(10, secs(1)).await;
        relay.link.kill();
        let (other, _successor) = pulling(&world);
        assert!(other.claim(10, secs(20)).await.is_empty(), "both slots are taken");

        other.deliver(claims[1].token).await.unwrap();
        let next = other.claim(10, secs(1)).await;
        assert_eq!(Vec::from_iter(next.iter().map(|it| &it.delivery.envelope.id)), [&ids[3]]);
        other.deliver(claims[0].token).await.unwrap();
        assert_eq!(one(&other).await.delivery.envelope.id, ids[2]);
        assert_eq!(world.count("q", State::Unknown), 0);
    });
}

#[test]
fn a_long_job_runs_once_through_three_deploys() {
    simulate(|| async {
        let world = world(policy! { pull: true }, |_, _| Reply::delivered(1));
        world.fill("q", None, "", 1);
        let (mut workers, mut relay) = serving(&world);
        let token = workers.claim("q", 1).await[0].claim.unwrap();
        for beat in 1..=60 {
            sleep(secs(10)).await;
            assert_eq!(workers.extend(None, &[token], None).await, Ok(vec![token]));
            if beat % 18 == 0 {
                let (next, began) = (serving(&world), Instant::now());
                relay.stop().await;
                assert!(began.elapsed() < secs(1), "a relay does not wait for a worker's job");
                (workers, relay) = next;
                assert!(timeout(secs(5), workers.claim("q", 1)).await.is_err());
            }
        }
        workers.settle(None, &[(token, Outcome::Delivered.into())]).await.unwrap();
        world.reach("q", State::Delivered, 1, secs(1)).await;
    });
}

#[test]
fn a_worker_that_could_reach_no_relay_or_store_keeps_its_claims() {
    simulate(|| async {
        let world = world(policy! { pull: true }, |_, _| Reply::delivered(1));
        world.fill("q", None, "", 1);
        let (workers, relay) = serving(&world);
        let token = workers.claim("q", 1).await[0].claim.unwrap();
        relay.stop().await;
        sleep(secs(300)).await;
        let (workers, relay) = serving(&world);
        sleep(secs(20)).await;
        assert_eq!(workers.extend(None, &[token], Some(secs(11))).await, Ok(vec![token]));

        // This is too short for the relay to lose its lease.
        sleep(secs(10)).await;
        relay.link.cut(ms(1500));
        sleep(secs(20)).await;
        assert_eq!(workers.extend(None, &[token], None).await, Ok(vec![token]));
        world.reach("q", State::Retrying, 1, secs(31)).await;
    });
}

#[test]
fn a_dead_workers_claims_do_not_slow_the_others() {
    simulate(|| async {
        let (world, source, _relay) = start(policy! { timeout: secs(2), concurrency: n(1000) });
        world.fill("q", None, "", 50);
        assert_eq!(source.claim(50, secs(1)).await.len(), 50);
        sleep(secs(5)).await;
        assert_eq!(source.claim(50, secs(1)).await.len(), 50);
    });
}

#[test]
fn waiting_workers_cause_no_more_calls_than_one() {
    simulate(|| async {
        let world = world(policy! { pull: true }, |_, _| Reply::delivered(1));
        let (workers, _relay) = serving(&world);
        let calls_with = async |more| {
            for _ in 0..more {
                let workers = workers.clone();
                tokio::spawn(async move {
                    loop {
                        _ = timeout(ms(fastrand::u64(15_000..20_000)), workers.claim("q", 10))
                            .await;
                        sleep(ms(1)).await;
                    }
                });
            }
            sleep(secs(30)).await;
            let before = world.truth().store_calls;
            sleep(secs(100)).await;
            world.truth().store_calls - before
        };
        let (none, thousand) = (calls_with(0).await, calls_with(1000).await);
        assert!(thousand <= none + 25, "{thousand} against {none}");
    });
}

#[test]
fn lanes_on_other_relays_get_their_turns_and_start_only_what_is_taken() {
    simulate(|| async {
        let world = world(policy! { lanes: n(4) }, |_, _| Reply::delivered(1));
        let ((source, _first), _second) = (pulling(&world), pulling(&world));
        sleep(secs(10)).await;
        world.fill("q", None, "", 400);
        sleep(secs(1)).await;
        let mut by_lane = [0; 4];
        for _ in 0..100 {
            let claim = one(&source).await;
            by_lane[claim.delivery.envelope.id.parse::<usize>().unwrap() % 4] += 1;
            source.deliver(claim.token).await.unwrap();
        }
        assert!(by_lane.iter().all(|&count| count >= 20), "{by_lane:?}");
        assert_eq!(world.truth().parked_writes, 0);
    });
}

#[test]
fn nothing_starts_until_it_is_asked_for_and_the_limits_hold() {
    simulate(|| async {
        let policy = policy! { rate: Some(1.0), burst: n(3), concurrency: n(4) };
        let (world, source, _relay) = start(policy);
        world.fill("q", None, "", 10);
        sleep(secs(100)).await;
        assert_eq!(world.count("q", State::Pending), 10);

        let claims = source.claim(10, ms(100)).await;
        assert_eq!(claims.len(), 3);
        assert!(source.claim(10, ms(900)).await.is_empty());
        assert_eq!(source.claim(10, ms(300)).await.len(), 1);
        assert!(source.claim(10, secs(10)).await.is_empty(), "every slot is taken");
        source.deliver(claims[0].token).await.unwrap();

        // A caller that goes away with its answer on the way uses no attempt.
        let mut gone = Box::pin(source.claim(1, secs(1)));
        assert!((&mut gone).now_or_never().is_none());
        world.reach("q", State::InFlight, 4, secs(1)).await;
        sleep(ms(50)).await;
        drop(gone);
        assert_eq!(source.claim(1, secs(2)).await.len(), 1);
        assert!(world.store.messages("q").iter().all(|message| message.past.attempts == 0));
    });
}

#[test]
fn a_queue_that_nobody_asks_for_keeps_no_slot_of_a_shared_limit() {
    simulate(|| async {
        let policy = policy! { limit: Some("one".into()) };
        let world = world(policy.clone(), |_, _| Reply::delivered(1));
        world.limit(Limit { name: "one".into(), rate: None, burst: n(1), concurrency: Some(n(1)) });
        world.queue("pushed", policy);
        world.fill("q", None, "", 1);
        world.fill("pushed", None, "", 5);
        let source = Source::new();
        let _relay =
            world.spawn(&["pushed"], |relay, stop| relay.pull("q", &source).run(stop.map(drop)));
        world.reach("pushed", State::Delivered, 5, secs(1)).await;
        source.deliver(one(&source).await.token).await.unwrap();
    });
}

#[test]
fn a_crash_leaves_no_doubt_about_the_messages_behind_a_claim() {
    simulate(|| async {
        let (world, source, relay) = start(Policy::default());
        world.fill("q", Some("k"), "", 40);
        let mut claims = Vec::new();
        for _ in 0..20 {
            for Claim { token, .. } in claims {
                source.deliver(token).await.unwrap();
            }
            claims = source.claim(10, secs(1)).await;
        }
        relay.link.kill();
        let (other, _successor) = pulling(&world);
        sleep(secs(20)).await;
        other.deliver(claims[0].token).await.unwrap();
        assert_eq!(one(&other).await.delivery.attempt(), 1);
    });
}

#[test]
fn the_seed_of_a_relays_other_random_numbers_does_not_give_away_its_tokens() {
    let tokens = Arc::new(std::sync::Mutex::new(Vec::new()));
    for tokens in [tokens.clone(), tokens.clone()] {
        assert!(crate::passes(1, move || async move {
            let (world, source, _relay) = start(Policy::default());
            world.fill("q", None, "", 1);
            let token = one(&source).await.token;
            tokens.lock().unwrap().push(token);
        }));
    }
    let [first, second] = tokens.lock().unwrap()[..] else { panic!("a run had no claim") };
    assert_eq!(first.offer(), second.offer(), "the run did not repeat");
    assert_ne!(first.secret(), second.secret());
}
