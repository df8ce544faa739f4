//! A message's content, and what producers and outcomes do to it.

use std::slice;

use sendoff_core::{DeliveredPayload, JSON, Reply, State, Time, store::*};

use super::{
    Write,
    env::{Env, FUTURE, Q, message, parks, row, same, some, until},
};
use crate::conformance::Checked;

pub(super) async fn load(mut env: Env) -> Checked {
    let mut all: Vec<_> = (0..20).map(|_| message(Q, None)).collect();
    all[3].payload.clear();
    all[5] = message(Q, Some("\u{1f4e6}"));
    all[5].payload = (0..=u8::MAX).cycle().take(1 << 20).collect();
    all[5].payload_version = u16::MAX;
    all[5].metadata = [("Caf\u{e9}".into(), " \"\\\n".into())].into();
    all[5].idempotency_key = Some("once".into());
    all[5].available_at = FUTURE;
    all[5].content_type = "a/b".into();
    let tenants = [(0, "a"), (5, "caf\u{e9} \""), (6, "b"), (19, "a")];
    tenants.into_iter().for_each(|(at, tenant)| all[at].tenant = Some(tenant.into()));
    let entries = env.produce(&all).await?;
    for (entry, message) in entries.iter().zip(&all) {
        let flow = message.tenant.as_deref().map_or(Flow::NONE, Flow::of);
        same("the flow that a message is sorted into", entry.flow, flow)?;
    }
    for wanted in [&[3, 4, 5][..], &[2, 4, 7], &[0, 19]] {
        let positions: Vec<_> = wanted.iter().map(|&at| entries[at].position).collect();
        let loaded = env.relay.load(env.lane.lease, &positions).await?;
        same("the messages loaded", loaded.len(), wanted.len())?;
        for (content, &at) in loaded.into_iter().zip(wanted) {
            let mut found = content.envelope.map(|found| *found);
            found.iter_mut().for_each(|found| found.created_at = all[at].created_at);
            ensure!(found.as_ref() == Some(&all[at]), "message {at} loads as another, or altered");
        }
    }
    Ok(())
}

pub(super) async fn amendments(mut env: Env) -> Checked {
    let all = [message(Q, None), message(Q, None)];
    let entries = env.produce(&all).await?;
    let positions: Vec<_> = entries.iter().map(|entry| entry.position).collect();
    let amend =
        || vec![Write::Cancel(all[0].id.clone()), Write::Reschedule(all[1].id.clone(), FUTURE)];
    let seen = async || {
        let loaded = env.relay.load(env.lane.lease, &positions).await?;
        // A store may report the first due time as if it were a new one.
        let first = Amendment::Rescheduled(Time(all[0].available_at.as_microsecond()));
        let news = |content: LoadedMessage| content.amendment.filter(|&found| found != first);
        Checked::Ok(loaded.into_iter().map(news).collect::<Vec<_>>())
    };

    let open = env.harness.begin(amend()).await;
    same("amendments that are not committed", seen().await?, [Some(Amendment::Undecided); 2])?;
    open.end(false).await;
    same("amendments that were rolled back", seen().await?, [None; 2])?;

    env.write(amend()).await;
    let due = Time(FUTURE.as_microsecond());
    let wanted = [Amendment::Cancelled, Amendment::Rescheduled(due)].map(Some);
    same("amendments that were committed", seen().await?, wanted)?;
    let batches = env.fetch(Fetch { batches: Some(0), limit: 9, ..Fetch::default() }).await?;
    same("the due time in the batch", batches.batches[0].entries[1].due, Some(due))
}

pub(super) async fn commands(mut env: Env) -> Checked {
    let mut all = [(); 2].map(|()| message(Q, None));
    all.iter_mut().for_each(|message| message.available_at = FUTURE);
    let entries = env.produce(&all).await?;
    let rows: Vec<_> = entries.iter().map(|&entry| row(entry, State::Scheduled)).collect();
    env.settle(&entries, parks(&rows)).await?;

    let sooner = FUTURE - jiff::SignedDuration::from_hours(1);
    let cancel = (Write::Cancel(all[0].id.clone()), Action::Cancel, None);
    let moved = Write::Reschedule(all[1].id.clone(), sooner);
    let reschedule = (moved, Action::Reschedule, Some(Time(sooner.as_microsecond())));
    for ((write, action, due), target) in [cancel, reschedule].into_iter().zip(rows) {
        env.write(vec![write]).await;
        for route_amendments in [None, Some(Lease { token: env.role.token ^ 1, ..env.role })] {
            env.relay.scan(&Scan { route_amendments, ..env.sorter.scan() }).await?;
        }
        ensure!(env.next_command().await?.is_none(), "it routed an amendment without the token");
        until("a heartbeat to tell of a command", async || {
            env.sort().await?;
            Ok((env.relay.beat().await?.commanded == [env.lane.lease.lane]).then_some(()))
        })
        .await?;
        // Reading a command must not use it up.
        env.next_command().await?;
        let command = some("a command that was read before", env.next_command().await?)?;
        same("the command", command.action, action)?;
        let targets = command.targets.iter().map(|&(target, new)| (target, due.and(new)));
        same("its targets", targets.collect::<Vec<_>>(), [(target, due)])?;

        env.settle(&[], Changes { command: Some((command.id, 1)), ..Changes::default() }).await?;
        ensure!(env.next_command().await?.is_none(), "a command outlasted its checkpoint");
        same("the lanes with a command", env.relay.beat().await?.commanded, [0; 0])?;
    }
    Ok(())
}

pub(super) async fn follow_ups(mut env: Env) -> Checked {
    let mut cause = message(Q, Some("k"));
    cause.payload = "[1]".into();
    cause.tenant = Some("acme".into());
    let entries = env.produce(slice::from_ref(&cause)).await?;
    let (position, topic) = (entries[0].position, Q.into());
    let follow_ups = vec![FollowUp::new(position, topic, State::Dead, true)];
    // The second is what a replay that dies again would write.
    for _ in 0..2 {
        let dead = parks(&[row(entries[0], State::Dead)]);
        env.settle(&entries, Changes { follow_ups: follow_ups.clone(), ..dead }).await?;
    }

    let sorted = env.sort().await?.into_iter().flat_map(|batch| batch.entries);
    let positions: Vec<_> = sorted.map(|entry| entry.position).collect();
    same("the messages that follow one outcome", positions.len(), 1)?;
    let loaded = env.relay.load(env.lane.lease, &positions).await?.pop();
    let next = some("the follow-up's content", loaded.and_then(|content| content.envelope))?;
    ensure!(next.id != cause.id, "the follow-up has its cause's id");
    let carried = (&next.payload, &next.ordering_key, &next.tenant);
    same(
        "its payload, key and tenant",
        carried,
        (&cause.payload, &cause.ordering_key, &cause.tenant),
    )?;
    let told = ["id", "outcome", "unknown"].map(|name| next.metadata.get(&format!("cause-{name}")));
    let told = told.map(|text| text.map(String::as_str));
    same("its cause", told, [&cause.id, "dead", "true"].map(Some))
}

pub(super) async fn passed_replies(mut env: Env) -> Checked {
    use DeliveredPayload::{Both, Original};
    let of = |body: &'static [u8], content_type| Reply::http(200).with_body(body, content_type);
    let text = Some("text/plain");
    let both = |member: &str| format!(r#"{{"message": [1.0], {member}}}"#);
    let cases = [
        (Original, Reply::default(), "[1.0]".into(), JSON, None),
        (DeliveredPayload::Reply, of(b"ok", text), "ok".into(), "text/plain", None),
        (DeliveredPayload::Reply, of(b"ok", None), "ok".into(), "application/octet-stream", None),
        (DeliveredPayload::Reply, of(b"", text), "null".into(), JSON, Some("none")),
        (Both, of(b"1.50", Some("a/b+JSON; v=1")), both(r#""reply": 1.50"#), JSON, None),
        (Both, of(b"1.50", text), both(r#""reply": "1.50""#), JSON, None),
        (Both, of(br#" {"a":"\u0000"}"#, text), both(r#""reply":  {"a":"\u0000"}"#), JSON, None),
        (
            Both,
            of(br#"1, "message": 2"#, Some(JSON)),
            both(r#""reply": "1, \"message\": 2""#),
            JSON,
            None,
        ),
        (Both, of(b"\xff", Some(JSON)), both(r#""reply_base64": "/w==""#), JSON, None),
        (Both, of(b"\0", text), both(r#""reply_base64": "AA==""#), JSON, None),
        (Both, of(b"12", Some(JSON)).cut_to(1), both(r#""reply": null"#), JSON, Some("truncated")),
    ];
    for (payload, reply, expected, content_type, lacks) in cases {
        let mut cause = message(Q, None);
        cause.payload = "[1.0]".into();
        cause.metadata.insert("cause-reply".into(), "of an earlier step".into());
        let entries = env.produce(slice::from_ref(&cause)).await?;
        let plain = FollowUp::new(entries[0].position, Q.into(), State::Delivered, false);
        let follow_ups = vec![FollowUp { payload, reply, ..plain }];
        env.settle(&entries, Changes { follow_ups, ..Changes::default() }).await?;

        let sorted = env.sort().await?.into_iter().flat_map(|batch| batch.entries);
        let positions: Vec<_> = sorted.map(|entry| entry.position).collect();
        let loaded = env.relay.load(env.lane.lease, &positions).await?.pop();
        let next = some("the follow-up's content", loaded.and_then(|content| content.envelope))?;
        same("its payload", &*String::from_utf8_lossy(&next.payload), expected.as_str())?;
        same("its content type", &*next.content_type, content_type)?;
        same("its cause-reply", next.metadata.get("cause-reply").map(String::as_str), lacks)?;
    }
    Ok(())
}
