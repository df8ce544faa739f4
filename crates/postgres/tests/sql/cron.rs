//! Cron expressions and zones, against croner and jiff.

use croner::parser::{CronParser, FixedTimeRule};
use fastrand::Rng;
use jiff_1::{SignedDuration, Timestamp, tz::TimeZone};

use crate::db::Db;

/// They change by an hour, by half an hour, by two hours, at midnight, backwards in summer, or never.
const ZONES: [&str; 9] = [
    "Europe/Berlin",
    "America/New_York",
    "Australia/Lord_Howe",
    "Antarctica/Troll",
    "America/Havana",
    "America/Santiago",
    "Europe/Dublin",
    "Asia/Kathmandu",
    "UTC",
];

/// A field with a star, or one with neither a star nor a step. Crons differ on whether a time like
/// `1-5/2` is fixed.
fn field(rng: &mut Rng, low: u32, high: u32, is_wild: bool) -> String {
    let (a, b) = (rng.u32(low..=high), rng.u32(low..=high));
    match (is_wild, rng.u8(..3)) {
        (true, 0) => "*".into(),
        (true, _) => format!("*/{}", rng.u32(2..=high.max(2))),
        (false, 0) => a.to_string(),
        (false, 1) => format!("{}-{}", a.min(b), a.max(b)),
        (false, _) => format!("{a},{b}"),
    }
}

fn expression(rng: &mut Rng) -> String {
    let (wild_minute, wild_hour) = (rng.u8(..4) == 0, rng.u8(..4) == 0);
    // The clocks change in the small hours.
    let last_hour = if rng.bool() { 3 } else { 23 };
    let time = [
        rng.u32(..60).to_string(),
        field(rng, 0, 59, wild_minute),
        field(rng, 0, last_hour, wild_hour),
    ];
    let date = match rng.u8(..14) {
        0 => format!("{} * *", field(rng, 1, 31, false)),
        1 => format!("* {} *", field(rng, 1, 12, false)),
        2 => format!("* * {}", field(rng, 0, 6, false)),
        3 => format!("{} * {}", field(rng, 1, 31, false), field(rng, 0, 6, false)),
        4 => format!("L {} *", field(rng, 1, 12, true)),
        5 => format!("* * {}#{}", rng.u8(..7), rng.u8(1..=5)),
        6 => format!("* * {}L", rng.u8(..7)),
        7 => "2-28/5 jan-OCT/3 *".into(),
        8 => "* * Mon-wed,7".into(),
        _ => "* * *".into(),
    };
    format!("{} {date}", time.join(" "))
}

#[tokio::test]
async fn ticks_are_those_of_another_cron_around_each_change_of_the_clocks() {
    let (db, mut rng) = (Db::new().await, Rng::with_seed(1));
    let parser = CronParser::builder().fixed_time_rule(FixedTimeRule::NoWildcard).build();
    let next_tick =
        "select extract(epoch from sendoff.next_tick($1, $2, to_timestamp($3::bigint)))::bigint";
    let next_tick = db.client.prepare(next_tick).await.unwrap();
    for _ in 0..1200 {
        let (text, name) = (expression(&mut rng), rng.choice(ZONES).unwrap());
        let (cron, zone) = (parser.parse(&text).unwrap(), TimeZone::get(name).unwrap());
        let sometime = Timestamp::from_second(rng.i64(1_600_000_000..1_700_000_000)).unwrap();
        let change = zone.following(sometime).next().map_or(sometime, |it| it.timestamp());
        let reach = rng.choice([2, 7200, 200_000]).unwrap();
        let mut after = (change + SignedDuration::from_secs(rng.i64(-reach..reach / 2)))
            .to_zoned_datetime(zone);
        for _ in 0..3 {
            let expected = cron.find_next_occurrence(&after, false).unwrap();
            let second = after.timestamp().as_second();
            let row = db.client.query_one(&next_tick, &[&text, &name, &second]).await.unwrap();
            let got = Timestamp::from_second(row.get(0)).unwrap();
            assert_eq!(got, expected.timestamp(), "{text} after {after}");
            after = expected;
        }
    }
}

#[tokio::test]
async fn rare_dates_and_short_names_tick_as_documented() {
    let db = Db::new().await;
    db.text("set timezone = 'Pacific/Chatham'").await;
    for (cron, zone, after, expected) in [
        ("0 0 29 2 *", "UTC", "2096-03-01 00:00", "2104-02-29 00:00:00"),
        ("@weekly", "UTC", "2030-01-01 00:00", "2030-01-06 00:00:00"),
        (" 0\t0 ? * fri-sun ", "Etc/GMT+3", "2030-01-05 12:00", "2030-01-06 03:00:00"),
        ("50/4 * * * * *", "UTC", "2030-01-01 00:00:54.5", "2030-01-01 00:00:58"),
        // Samoa skipped this whole day.
        ("0 12 30 12 *", "Pacific/Apia", "2011-12-01 00:00", "2011-12-30 10:00:00"),
        ("*/20 30 2 * * *", "Europe/Berlin", "2030-03-30 12:00", "2030-03-31 01:00:00"),
        ("*/30 2 27 10 *", "Europe/Berlin", "2030-10-27 00:45", "2030-10-27 01:00:00"),
    ] {
        let sql =
            format!("select sendoff.next_tick('{cron}', '{zone}', '{after}Z') at time zone 'UTC'");
        assert_eq!(db.text(&sql).await, expected, "{cron}");
    }
}

#[tokio::test]
async fn a_wrong_expression_or_zone_is_refused_with_its_cause() {
    let db = Db::new().await;
    let long = format!("{}1 * * * *", "1,".repeat(500));
    for (cron, zone, words) in [
        ("", "UTC", "five fields"),
        ("* * * *", "UTC", "five fields"),
        ("* * * * * * *", "UTC", "five fields"),
        ("@reboot", "UTC", "five fields"),
        ("60 * * * *", "UTC", "minute, which must be from 0 to 59"),
        ("* 24 * * *", "UTC", "hour"),
        ("* * 0 * *", "UTC", "day, which must be from 1 to 31"),
        ("* * * MON *", "UTC", "from JAN to DEC"),
        ("* * * * 8", "UTC", "weekday"),
        ("* 22-2 * * *", "UTC", "runs backwards"),
        ("*/0 * * * *", "UTC", "step"),
        ("*/90 * * * *", "UTC", "step"),
        ("1,,2 * * * *", "UTC", "write a number"),
        ("*5 * * * *", "UTC", "write a number"),
        ("*-5 * * * *", "UTC", "write a number"),
        ("99999999999 * * * *", "UTC", "write a number"),
        ("5L * * * *", "UTC", "write a number"),
        ("* * * * 1#6", "UTC", "write a number"),
        ("５ * * * *", "UTC", "write a number"),
        ("0 0 1 1 *\u{c}", "UTC", "write a number"),
        (&long, "UTC", "1000 bytes"),
        ("0 0 30 2 *", "UTC", "never ticks"),
        ("* 2 * 3 SUNL", "Europe/Berlin", "never ticks"),
        ("* * * * *", "Europe/Berln", "not a zone"),
        ("* * * * *", "", "not a zone"),
        ("* * * * *", "CEST", "not a zone"),
        ("* * * * *", "UTC+3", "not a zone"),
        ("* * * * *", "+03:00", "not a zone"),
        ("* * * * *", "Europe/Berlin+1", "not a zone"),
    ] {
        let sql = format!("select sendoff.put_schedule('a', '{cron}', 't', timezone => '{zone}')");
        let error = db.attempt(&sql).await.expect_err(&sql);
        let expected =
            if words == "not a zone" { ("SD082", "timezone") } else { ("SD081", "cron") };
        assert_eq!((error.code().code(), error.column().unwrap()), expected, "{sql}");
        assert!(error.message().contains(words), "{error:?}");
    }
}

#[tokio::test]
async fn every_place_that_the_server_knows_is_a_zone() {
    let sql = "select count(sendoff.next_tick('@daily', name)) > 300 from pg_timezone_names
        where name ~ '^(Africa|America|Antarctica|Asia|Atlantic|Australia|Europe|Indian|Pacific)/|^Etc/GMT[+-]'";
    assert_eq!(Db::new().await.text(sql).await, "t");
}
