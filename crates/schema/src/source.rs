//! The editable SQL, and the scripts that are made from it.

use crate::VERSION;

/// Joins some files of a folder in `sql`, with an empty line after each.
macro_rules! files {
    ($folder:literal: $($name:literal)*) => {
        concat!($(include_str!(concat!("../sql/", $folder, "/", $name, ".sql")), "\n"),*)
    };
}

/// The tables as they are now, with the types and functions that their stored data depends on.
const TABLES: &str = files!("tables":
    "log" "limits" "dedupe" "queues" "rounds" "checkpoints" "offers" "commands" "amending" "leases" "jobs"
    "retention" "samples" "inbox" "erase" "replies" "expiry" "webhooks" "schedules" "capture"
);

/// Every other function, view and trigger, each after those that its definition needs.
const FUNCTIONS: &str = files!("functions":
    "version" "access" "jobs" "log" "envelope" "dedupe" "enqueue" "topics" "fan_out" "queues" "rounds"
    "repair" "origin" "reasons" "copies" "chunks" "flows" "checkpoints" "fetch" "resizing" "commands" "deliveries"
    "amending" "leases" "asks" "settlements" "offers" "ownership" "declarations" "views" "replies" "unrouted"
    "selection" "inspection" "operations" "deleting" "erase"
    "prunable" "sweeps" "recycling" "pruning" "restore" "tasks" "samples" "packing" "charts" "attention" "search"
    "inbox" "rates" "tenant_settings" "slowdowns" "stalls" "tenants" "old_names" "old_signatures"
    "expiry" "debounce" "endpoints" "endpoint_health" "endpoint_deliveries" "portal_links"
    "cron" "ticks" "schedules" "captured_rows" "capture"
    "tail" "testing" "planning"
);

/// The script for a database that has no schema yet. `{schema}` stands for its quoted name.
pub(crate) fn install() -> String {
    fill(include_str!("../sql/install.sql")).replace("{tables}", TABLES)
}

/// The name of each table, primary key, index, sequence, view, function and trigger in a whole schema.
pub fn objects() -> Vec<String> {
    let slots = (0..16).flat_map(|slot| [format!("log_{slot}"), format!("log_{slot}_pkey")]);
    let mut names = Vec::from_iter(slots);
    for line in TABLES.lines().chain(FUNCTIONS.lines()) {
        let Some(rest) = line.strip_prefix("create ") else { continue };
        let mut words = rest
            .split([' ', '('])
            .filter(|w| !["or", "replace", "unlogged", "constraint"].contains(w));
        let (Some(kind), Some(name)) = (words.next(), words.next()) else { continue };
        let name = name.trim_start_matches("sendoff.").trim_end_matches(';');
        match kind {
            "type" | "domain" | "procedure" => continue,
            // These two have no rows of their own.
            "table" if !["log", "live"].contains(&name) => names.push(format!("{name}_pkey")),
            _ => {}
        }
        names.push(name.into());
    }
    names
}

fn fill(template: &str) -> String {
    template.replace("{version}", &VERSION.to_string()).replace("{functions}", FUNCTIONS)
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeMap, env, fs, path::PathBuf};

    use super::*;
    use crate::Schema;

    /// Add a version's checksum here when it is released.
    const RELEASED: &[&str] = &[
        "6376af73cb1f11227565292feb67703539bee48de69ff6f92c7d3f052c90e4e8ae0d4e234f2012aadb458067c69c124e",
    ];

    fn read_all(folder: &str) -> BTreeMap<PathBuf, String> {
        let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
    }

    /// A migration's line `{define NAME}` becomes the paragraph of `sql/tables` that creates NAME.
    fn expand(line: &str) -> String {
        let Some(name) = line.strip_prefix("{define ") else { return format!("{line}\n") };
        let creates = |line: &str| {
            let mut words = line.split([' ', '(']).filter(|word| *word != "unlogged");
            let object = words.nth(2).map(|it| it.trim_start_matches("sendoff."));
            line.starts_with("create ") && object == name.strip_suffix('}')
        };
        format!("{}\n", TABLES.split("\n\n").find(|it| it.lines().any(creates)).expect(line))
    }

    /// `scripts/freeze-schema` runs this test to write the script.
    #[test]
    fn the_newest_script_is_made_from_the_source() {
        let part = |name| -> String {
            let files = read_all(&format!("sql/migrations/{VERSION}/{name}"));
            files.values().flat_map(|sql| sql.lines().chain([""])).map(expand).collect()
        };
        let script = fill(include_str!("../sql/upgrade.sql"))
            .replace("{before}", &part("before"))
            .replace("{after}", &part("after"));
        let path = format!("versions/{VERSION}.sql");
        if env::var_os("SENDOFF_FREEZE").is_some() && RELEASED.len() < VERSION as usize {
            fs::write(&path, &script).unwrap();
        }
        assert!(
            fs::read_to_string(&path).unwrap() == script,
            "{path} is stale: run scripts/freeze-schema, after adding a version if this one is released"
        );
    }

    /// The other languages' packages make the install script from this outline when they are built.
    /// `scripts/freeze-schema` runs this test to write it.
    #[test]
    fn the_newest_script_for_an_install_has_an_outline() {
        let includes = |folder, joined: &str| -> String {
            let mut files = Vec::from_iter(read_all(folder));
            files.sort_by_key(|(_, sql)| joined.find(sql));
            files.iter().map(|(path, _)| format!("{{include {}}}\n", path.display())).collect()
        };
        let outline = include_str!("../sql/install.sql")
            .replace("{version}", &VERSION.to_string())
            .replace("{tables}", &includes("sql/tables", TABLES))
            .replace("{functions}", &includes("sql/functions", FUNCTIONS));
        if env::var_os("SENDOFF_FREEZE").is_some() {
            fs::write("install.outline", &outline).unwrap();
        }
        assert!(
            fs::read_to_string("install.outline").unwrap() == outline,
            "install.outline is stale: run scripts/freeze-schema"
        );
    }

    #[test]
    fn no_released_script_has_changed() {
        let checksums = Vec::from_iter(Schema::default().migrations().iter().map(|m| m.checksum()));
        assert_eq!(checksums[..RELEASED.len()], *RELEASED);
    }

    #[test]
    fn every_file_is_used() {
        for (folder, joined) in [("sql/tables", TABLES), ("sql/functions", FUNCTIONS)] {
            for (path, sql) in read_all(folder) {
                assert!(joined.contains(&sql), "{path:?} is not listed");
            }
        }
    }

    /// Knex takes any question mark for a parameter, and SQLAlchemy a colon before a name.
    #[test]
    fn no_script_has_what_looks_like_a_parameter() {
        let word = |c: char| c.is_alphanumeric() || c == '_';
        for installed in 0..VERSION {
            for line in Schema::default().migration_sql(installed).lines() {
                let named = line.match_indices(':').any(|(at, _)| {
                    let (before, after) = (&line[..at], &line[at + 1..]);
                    after.starts_with(word) && !before.ends_with(|c| word(c) || c == ':')
                });
                assert!(!named && !line.contains('?'), "{line}");
            }
        }
    }
}
