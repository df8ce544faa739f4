//! Scenarios at a size that shows only that they still run and pass their own checks.

use std::process::Command;

fn run(scenarios: &str, options: &str) {
    let mut bench = Command::new(env!("CARGO_BIN_EXE_sendoff-bench"));
    bench.args(scenarios.split_whitespace()).args(options.split(' '));
    let bench = bench.args(["--runs", "1", "--json"]).output().unwrap();
    let (report, log) =
        (String::from_utf8_lossy(&bench.stdout), String::from_utf8_lossy(&bench.stderr));
    assert!(bench.status.success(), "{log}{report}");
    assert!(scenarios.split_whitespace().all(|name| report.contains(name)), "{report}");
}

#[test]
fn every_long_scenario_runs() {
    let long = "endurance-snapshot endurance-writer recycle upgrade memory-large memory-deep console drain-watched";
    run(long, "--messages 300 --rate 50 --only sendoff");
}

#[test]
fn every_wide_input_runs() {
    let wide =
        "50-bytes 16-kib 1-mib scheduled idempotent failures fan-out idle-queues slow-receiver
        far-database traced shared-limit inbox api create-queues adopt
        placeholders kept-replies passed-replies mass-expiry debounce debounce-8";
    run(wide, "--messages 10 --only sendoff");
}

#[test]
fn every_scenario_with_tenants_runs() {
    let tenants = "quiet-tenant quiet-tenant-failing quiet-tenant-hanging quiet-tenant-limited
        tenant-shares tenant-rates tenant-drain tenant-drain-http tenant-limits";
    run(tenants, "--messages 300 --only sendoff");
}

#[test]
fn every_scenario_with_webhooks_runs() {
    run("webhooks-drain webhooks-trouble webhooks-create", "--messages 100 --only sendoff");
}

/// The other peers would have to be fetched.
#[test]
fn the_contests_run_with_the_peers_that_are_built_in() {
    let contests = "drain one-key snapshot http http2 sustained transactions-64 bulk wal cost";
    run("waiting-workers", "--messages 20");
    run(contests, "--messages 100 --only sendoff river outbox");
}

#[test]
fn schedules_and_capture_run() {
    run("schedules capture", "--messages 100 --only sendoff");
}
