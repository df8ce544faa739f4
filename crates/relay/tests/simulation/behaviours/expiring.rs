//! Messages whose time runs out.

use std::time::Duration;

use sendoff_core::{OnUnknown, Outcome, Policy, Resolution, State, TenantSettings, store::Action};
use tokio::time::sleep;

use super::{fair, n, secs, simulate, world};
use crate::{
    liveness::by_payload,
    ms,
    network::Weather,
    receiver::Reply,
    world::{Settings, World},
};

fn expiring(
    world: &World,
    key: Option<&str>,
    payload: &str,
    life: Duration,
    count: usize,
) -> Vec<String> {
    world.commit((0..count).map(|_| {
        let mut message = world.message("q", key, payload);
        message.expires_at = Some((world.store.now() + life).timestamp());
        message
    }))
}

#[test]
fn a_loaded_message_that_waits_for_a_slot_does_not_start_late() {
    simulate(|| async {
        let world = world(policy! { concurrency: n(1) }, |_, _| Reply::delivered(50));
        let _relay = world.relay();
        sleep(secs(1)).await;
        for round in 1..=5 {
            world.fill("q", None, "", 1);
            expiring(&world, None, "", ms(40), 1);
            world.reach("q", State::Expired, round, secs(1)).await;
            sleep(ms(200)).await;
        }
        assert_eq!((world.truth().loaded, world.count("q", State::Delivered)), (10, 5));
        world.check_history();
    });
}

#[test]
fn a_loaded_message_expires_once_while_commands_are_being_fetched() {
    simulate(|| async {
        let weather = Weather { latency: 8, ..Weather::default() };
        let world = World::new(Settings { weather, ..fair() }, |_, _, _| Reply::delivered(100));
        world.queue("q", policy! { concurrency: n(4) });
        let _relay = world.relay();
        for round in 0..40 {
            let ids = expiring(&world, None, "", ms(100 + round), 8);
            for _ in 0..30 {
                world.command("q", Action::Resolve(Resolution::Retry), &ids);
                sleep(ms(10)).await;
            }
        }
        sleep(secs(5)).await;
        let [delivered, expired] =
            [State::Delivered, State::Expired].map(|it| world.count("q", it));
        assert!(expired > 0 && delivered > 0 && delivered + expired == 320);
        world.check_history();
    });
}

#[test]
fn a_retry_expires_without_waiting_for_its_backoff_and_its_key_goes_on() {
    simulate(|| async {
        let mut policy = Policy::default();
        policy.retry.min_backoff = secs(3000);
        let world = world(policy, by_payload);
        let _relay = world.relay();
        expiring(&world, Some("k"), "fail", secs(2), 1);
        world.fill("q", Some("k"), "", 1);
        world.reach("q", State::Delivered, 1, secs(4)).await;
        assert_eq!((world.count("q", State::Expired), world.truth().visits.len()), (1, 2));
        world.check_history();
    });
}

#[test]
fn a_paused_tenants_spilled_messages_expire() {
    simulate(|| async {
        let mut settings = fair();
        (settings.bounds.window, settings.bounds.round) = (64, 32);
        let world = World::new(settings, |_, _, _| Reply::delivered(1));
        world.queue("q", policy! { expire_after: Some(secs(10)) });
        let mut paused = TenantSettings::default();
        paused.paused = true;
        world.store.set_tenant("q", "flood", paused);
        let _relay = world.relay();
        world.fill_for("flood", "", 1000);
        world.fill_for("quiet", "", 1);
        world.reach("q", State::Delivered, 1, secs(5)).await;
        world.reach("q", State::Expired, 1000, secs(12)).await;
        assert_eq!(world.count("q", State::Pending), 0);
    });
}

#[test]
fn an_unknown_outcome_expires_only_once_it_is_to_be_retried() {
    simulate(|| async {
        let unknown = |_: &[u8], _| Reply::After(ms(1), Outcome::Unknown("why".into()));
        let world = world(policy! { on_unknown: OnUnknown::Hold }, unknown);
        let (_relay, ids) = (world.relay(), expiring(&world, None, "", secs(1), 1));
        sleep(secs(60)).await;
        assert_eq!(world.count("q", State::Unknown), 1);
        world.command("q", Action::Resolve(Resolution::Retry), &ids);
        world.reach("q", State::Expired, 1, secs(2)).await;
        assert_eq!(world.truth().visits.len(), 1);
    });
}

#[test]
fn a_reconciler_is_still_asked_after_the_expiry() {
    simulate(|| async {
        let settings = Settings { reconciles: true, ..fair() };
        let late = |_: &_, _: &_, _| Reply::After(ms(500), Outcome::Unknown("why".into()));
        let world = World::new(settings, late);
        world.queue("q", policy! { on_unknown: OnUnknown::Hold });
        let (_relay, ids) = (world.relay(), expiring(&world, None, "", ms(400), 1));
        world.reach("q", State::Expired, 1, secs(60)).await;
        let reason = world.store.status("q", &ids[0]).unwrap().reason;
        assert_eq!(reason.as_deref(), Some("resolved as retry by the reconciler"));
        assert_eq!(world.truth().visits.len(), 1);
    });
}
