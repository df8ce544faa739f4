//! The soak's short form. It needs the `sendoff` command, which `cargo test --workspace` builds.

use std::process::Command;

/// What a run must have done, or one of its checks had nothing to look at.
const EVENTS: [&str; 10] = [
    "burst sent",
    "claim extended",
    "endpoint deleted",
    "endpoint moved",
    "endpoint rotated",
    "job completed in SQL",
    "job settled over HTTP",
    "tick sent",
    "webhook sent",
    "worker died",
];

#[test]
fn a_short_soak_with_every_kind_of_fault_passes() {
    let options = ["--minutes", "0.3", "--fault-every", "600ms", "--rate", "200", "--seed", "1"];
    let soak = Command::new(env!("CARGO_BIN_EXE_sendoff-soak")).args(options).output().unwrap();
    let (report, faults) =
        (String::from_utf8_lossy(&soak.stdout), String::from_utf8_lossy(&soak.stderr));
    assert!(soak.status.success(), "{faults}{report}");
    let kinds = report.lines().find_map(|line| line.split_once(" faults: ")).unwrap().1;
    assert_eq!(kinds.split(',').count(), 26, "{kinds}");
    assert!(!report.contains("(Dropped, 0)"), "no command was left queued: {report}");
    for event in EVENTS {
        assert!(report.contains(event), "no {event}: {report}");
    }
}
