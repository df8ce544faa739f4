//! Tenants' shares, limits and trouble.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::FutureExt;
use sendoff_core::{Bounds, Policy, State, TenantSettings, store::Action};
use tokio::time::{Instant, sleep};

use super::{fair, n, secs, simulate, world};
use crate::{
    liveness::by_payload,
    ms,
    receiver::Reply,
    world::{Settings, World},
};

/// A world whose lanes have small windows, so that a few thousand messages are a flood.
pub(super) fn small_world(policy: Policy) -> Arc<World> {
    let bounds = Bounds { window: 2048, parked: 512, round: 256, chunk: 64, ..Bounds::default() };
    let reply =
        |_: &World, one: &sendoff_core::Delivery, before| by_payload(&one.envelope.payload, before);
    let world = World::new(Settings { bounds, ..fair() }, reply);
    world.queue("q", policy);
    world
}

fn set(world: &World, tenant: &str, change: impl FnOnce(&mut TenantSettings)) {
    let mut settings = TenantSettings::default();
    change(&mut settings);
    world.store.set_tenant("q", tenant, settings);
}

/// How many attempts each tenant starts in the next `period`.
async fn starts(world: &World, period: Duration) -> BTreeMap<String, usize> {
    let (before, mut counts) = (world.truth().visits.len(), BTreeMap::new());
    sleep(period).await;
    for visit in &world.truth().visits[before..] {
        *counts.entry(visit.tenant.clone().unwrap_or_default()).or_default() += 1;
    }
    counts
}

#[test]
fn a_quiet_tenant_starts_promptly_behind_any_flood() {
    let floods = ["50", "fail", "hang", "429"].map(|payload| (payload, None));
    for (payload, rate) in floods.into_iter().chain([("50", Some(10.0))]) {
        for flooder in ["flood", ""] {
            simulate(move || async move {
                let world = small_world(Policy::default());
                set(&world, "flood", |it| it.limits.rate = rate);
                let _relay = world.relay();
                world.trickle("quiet", ms(50), 1).await;
                world.fill_for(flooder, payload, 20_000);
                sleep(secs(1)).await;
                let waits = world.trickle("quiet", ms(73), 600).await;
                let longest = waits.iter().max().unwrap();
                assert!(*longest < ms(200), "{longest:?} behind {payload} of {flooder:?}");
                world.check_history();
            });
        }
    }
}

#[test]
fn the_first_tenant_is_found_behind_a_flood_with_none() {
    simulate(|| async {
        let world = small_world(Policy::default());
        world.fill_for("", "slow", 20_000);
        world.fill_for("quiet", "", 1);
        let _relay = world.relay();
        sleep(secs(3)).await;
        assert!(world.truth().visits.iter().any(|visit| visit.tenant.is_some()));
    });
}

/// A world in which 50 tenants have sent 400 messages each, in turn.
fn small_floods(payload: &str) -> Arc<World> {
    let world = small_world(Policy::default());
    (0..50).cycle().take(20_000).for_each(|it| _ = world.fill_for(&it.to_string(), payload, 1));
    world
}

#[test]
fn a_busy_lane_spills_small_floods_only_for_a_tenant_that_waits() {
    simulate(|| async {
        let world = small_floods("50");
        let _relay = world.relay();
        sleep(secs(5)).await;
        let unspilled = world.truth().written;
        let found = world.trickle("quiet", ms(50), 1).await;
        let waits = world.trickle("quiet", ms(73), 50).await;
        assert!(found[0] < secs(1) && waits.iter().all(|it| *it < ms(200)), "{found:?} {waits:?}");
        assert!(world.truth().written > 3 * unspilled, "{unspilled} {}", world.truth().written);
        world.check_history();
    });
}

#[test]
fn a_busy_lane_reads_quickly_past_small_floods_that_came_one_after_another() {
    simulate(|| async {
        let world = small_world(Policy::default());
        (0..200).for_each(|it| _ = world.fill_for(&it.to_string(), "50", 200));
        let _relay = world.relay();
        // Delivering them all takes half a minute.
        sleep(secs(2)).await;
        let waits = world.trickle("quiet", ms(73), 50).await;
        assert!(waits.iter().all(|it| *it < ms(200)), "{waits:?}");
    });
}

#[test]
fn a_very_slow_lane_spills_small_floods_before_any_tenant_waits() {
    simulate(|| async {
        let world = small_floods("slow");
        let _relay = world.relay();
        sleep(secs(5)).await;
        assert!(world.truth().written > 20_000 * 16, "{}", world.truth().written);
    });
}

#[test]
fn a_quiet_tenants_timers_are_not_behind_a_flood_of_them() {
    simulate(|| async {
        let world = small_world(Policy::default());
        let timer = |tenant: &str, wait| {
            let mut message = world.message("q", None, "50");
            (message.tenant, message.available_at) =
                (Some(tenant.into()), message.available_at + wait);
            message
        };
        world.commit((0..6000).map(|_| timer("flood", secs(2))));
        let quiet = world.commit([timer("quiet", secs(3))].into_iter());
        let _relay = world.relay();
        sleep(ms(3300)).await;
        assert_eq!(world.truth().visits("q", &quiet[0]).count(), 1);
        world.reach("q", State::Delivered, 6001, secs(10)).await;
        world.check_history();
    });
}

#[test]
fn one_tenant_alone_gets_every_slot_and_one_flow_writes_no_chunks() {
    simulate(|| async {
        let world = small_world(Policy::default());
        world.fill_for("only", "slow", 100);
        let _relay = world.relay();
        assert_eq!(starts(&world, ms(900)).await["only"], 64);

        let world = small_world(Policy::default());
        world.fill_for("", "50", 20_000);
        let _relay = world.relay();
        world.reach("q", State::Delivered, 20_000, secs(20)).await;
        assert!(world.truth().written < 20_000 * 20, "{}", world.truth().written);
    });
}

#[test]
fn tenants_get_shares_by_weight() {
    let by_rate = policy! { rate: Some(1000.0), concurrency: n(500) };
    for (tenants, policy) in [(3, Policy::default()), (3, by_rate), (120, Policy::default())] {
        simulate(move || async move {
            let (world, weight) = (small_world(policy), |tenant: usize| tenant as u32 % 3 + 1);
            for tenant in 0..tenants {
                set(&world, &tenant.to_string(), |it| it.weight = Some(n(weight(tenant))));
            }
            // Each has a backlog from the start, and until the end.
            for tenant in (0..tenants).cycle().take(600) {
                world.fill_for(&tenant.to_string(), "50", 60);
            }
            let _relay = world.relay();
            sleep(secs(4)).await;
            let starts = starts(&world, secs(8)).await;
            let each = starts.values().sum::<usize>() as f64 / (2 * tenants) as f64;
            assert!(each * (2 * tenants) as f64 > 7500.0, "{starts:?}");
            for tenant in 0..tenants {
                let share = starts[&tenant.to_string()] as f64 / each / f64::from(weight(tenant));
                assert!((0.9..1.1).contains(&share), "{tenant} got {share}: {starts:?}");
            }
        });
    }
}

#[test]
fn slow_attempts_count_for_their_time() {
    simulate(|| async {
        let world = small_world(Policy::default());
        world.fill_for("slow", "slow", 2000);
        world.fill_for("quick", "50", 20_000);
        let _relay = world.relay();
        sleep(secs(5)).await;
        let starts = starts(&world, secs(15)).await;
        let ratio = starts["slow"] as f64 * 20.0 / starts["quick"] as f64;
        assert!((0.85..1.15).contains(&ratio) && starts["quick"] > 8000, "{starts:?}");
    });
}

#[test]
fn a_tenants_limits_hold_across_lanes_restarts_and_crashes() {
    for (rate, burst, lanes) in [(20.0, 5, 1), (20.0, 1, 3), (0.2, 3, 1)] {
        simulate(move || async move {
            let mut policy = policy! { lanes: n(lanes) };
            (policy.tenants.rate, policy.tenants.burst) = (Some(rate), Some(n(burst)));
            policy.tenants.concurrency = Some(n(3));
            let reply = |_: &World, _: &_, _| Reply::delivered(60);
            let world = World::new(Settings { crashes: true, ..fair() }, reply);
            world.queue("q", policy);
            ["a", "b", "c"].into_iter().for_each(|tenant| _ = world.fill_for(tenant, "", 2000));
            let mut relays = vec![world.relay(), world.relay(), world.relay()];
            for round in 0..12 {
                sleep(secs(6)).await;
                let relay = relays.remove(0);
                if round % 4 == 3 {
                    relay.link.kill()
                } else {
                    _ = relay.stop().await
                }
                relays.push(world.relay());
            }
            world.check_history();
            let delivered = world.count("q", State::Delivered) as f64;
            assert!(delivered > 0.75 * 3.0 * 72.0 * rate, "{delivered}");
        });
    }
}

#[test]
fn a_crash_gives_a_tenant_no_second_burst() {
    simulate(|| async {
        let mut policy = Policy::default();
        (policy.tenants.rate, policy.tenants.burst) = (Some(0.1), Some(n(3)));
        let world =
            world(policy, |_, before| if before == 0 { Reply::Hang } else { Reply::delivered(1) });
        let first = world.relay();
        sleep(secs(5)).await;
        world.fill_for("a", "", 3);
        while world.truth().visits.len() < 3 {
            sleep(ms(1)).await;
        }
        first.link.kill();
        let _second = world.relay();
        world.reach("q", State::Delivered, 3, secs(40)).await;
        world.check_history();
    });
}

#[test]
fn a_stream_of_changes_neither_stops_a_backlog_nor_lets_a_paused_tenant_through() {
    simulate(|| async {
        let world = small_world(Policy::default());
        world.fill_for("busy", "5", 3000);
        let _relay = world.relay();
        for tenant in (0..1000).map(|n| n.to_string()) {
            set(&world, &tenant, |it| it.paused = true);
            world.fill_for(&tenant, "5", 1);
            sleep(ms(3)).await;
        }
        assert_eq!(world.count("q", State::Delivered), 3000);
        assert_eq!(world.truth().visits.len(), 3000);
    });
}

#[test]
fn a_change_of_settings_applies_to_the_backlog() {
    simulate(|| async {
        let world = small_world(Policy::default());
        ["a", "b"].into_iter().for_each(|tenant| _ = world.fill_for(tenant, "50", 10_000));
        let _relay = world.relay();
        let mut counts = Vec::new();
        for (rate, paused) in
            [(Some(10.0), false), (None, true), (Some(0.001), false), (None, false)]
        {
            set(&world, "a", |it| (it.limits.rate, it.paused) = (rate, paused));
            sleep(ms(500)).await;
            let starts = starts(&world, secs(1)).await;
            assert!(starts["b"] > 500);
            counts.push(starts.get("a").copied().unwrap_or(0));
        }
        assert!(matches!(counts[..], [9 | 10, 0, 0, (500..)]), "{counts:?}");
        world.reach("q", State::Delivered, 20_000, secs(20)).await;
        world.check_history();
    });
}

#[test]
fn a_paused_tenant_holds_up_neither_a_resize_nor_a_single_run() {
    simulate(|| async {
        let world = small_world(Policy::default());
        set(&world, "paused", |it| it.paused = true);
        let ids = world.commit((0..3000).map(|at| {
            let mut message = world.message("q", Some(&(at % 7).to_string()), "");
            message.tenant = Some("paused".into());
            message
        }));
        world.fill_for("other", "", 10);
        let once = world.spawn(&["q"], |relay, stop| relay.run_until_idle(stop.map(drop)));
        assert_eq!(once.wait().await.unwrap()[State::Delivered], 10);

        world.queue("q", policy! { lanes: n(3) });
        world.fill_for("other", "", 10);
        let _relay = world.relay();
        world.reach("q", State::Delivered, 20, secs(10)).await;
        world.command("q", Action::Discard, &ids[100..200]);
        assert_eq!(world.count("q", State::Pending) + world.count("q", State::Discarded), 3000);
        set(&world, "paused", |_| ());
        world.reach("q", State::Delivered, 2920, secs(30)).await;
        world.check_history();
    });
}

#[test]
fn a_tenants_outage_and_pause_outlast_a_handover_and_spare_the_others() {
    simulate(|| async {
        let world = small_world(Policy::default());
        world.fill_for("down", "fail", 1000);
        world.fill_for("throttled", "429", 1000);
        let relay = world.relay();
        sleep(secs(20)).await;
        relay.stop().await;
        world.fill_for("healthy", "50", 1000);
        let _relay = world.relay();
        let starts = starts(&world, secs(2)).await;
        assert!(starts["down"] < 20 && starts["healthy"] == 1000, "{starts:?}");
        assert!(!starts.contains_key("throttled"));
    });
}

#[test]
fn an_outage_that_spans_tenants_leaves_the_backlog_pending() {
    for down in [|| Reply::failed(5), || Reply::Hang] {
        simulate(move || async move {
            let back = Instant::now() + secs(600);
            let reply =
                move |_: &_, _| if Instant::now() < back { down() } else { Reply::delivered(5) };
            let world = world(Policy::default(), reply);
            (0..1000).for_each(|tenant| _ = world.fill_for(&tenant.to_string(), "", 10));
            let _relay = world.relay();
            sleep(secs(599)).await;
            assert!(world.truth().visits.len() < 300, "{}", world.truth().visits.len());
            world.reach("q", State::Delivered, 10_000, secs(90)).await;
        });
    }
}

#[test]
fn a_stream_of_new_tenants_does_not_starve_an_old_one() {
    simulate(|| async {
        let world = small_world(policy! { concurrency: n(4) });
        world.fill_for("old", "50", 1000);
        let _relay = world.relay();
        let mut counts = BTreeMap::new();
        for round in 0..200 {
            (0..4).for_each(|it| _ = world.fill_for(&format!("{round}/{it}"), "50", 1));
            counts.insert(round, starts(&world, ms(50)).await.get("old").copied().unwrap_or(0));
        }
        assert!(counts.range(100..).map(|(_, count)| count).sum::<usize>() >= 4, "{counts:?}");
    });
}

#[test]
fn a_busy_tenants_first_rate_applies_from_then_on() {
    simulate(|| async {
        let world = small_world(Policy::default());
        world.fill_for("a", "slow", 1000);
        let _relay = world.relay();
        sleep(ms(2500)).await;
        set(&world, "a", |it| it.limits.rate = Some(0.2));
        sleep(secs(1)).await;
        assert!(matches!(starts(&world, secs(21)).await.get("a"), Some(3..=5)));
    });
}
