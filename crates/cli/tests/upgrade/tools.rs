//! The recipes in `docs/installing.md`, with the real tools and the projects in `examples/migrations`.

use std::{env, fs, os::unix::fs::symlink, path::Path, process::Command, sync::LazyLock};

use sendoff::Schema;
use sendoff_devdb::testing::{fresh_database, shared};
use sendoff_postgres::VERSION;

use crate::{
    catalog::Catalog,
    released::version_1,
    support::{App, Process, binary, examples, without_settings},
};

const PAGE: &str = include_str!("../../../../docs/installing.md");
const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// It has the functions' bodies, so it shows if a tool has changed a character of them.
static EXPECTED: LazyLock<Catalog> =
    LazyLock::new(|| Catalog::read(&App::new(), &Schema::default()));

fn section(heading: &str) -> &'static str {
    PAGE.split_once(&format!("# {heading}\n")).unwrap().1.split("\n#").next().unwrap()
}

/// Follows a section's commands to install, and again with `--from 1` to upgrade.
fn follow(heading: &str, prepare: impl Fn(&App)) {
    let tools = [binary().parent().unwrap(), shared().bin_dir()].map(Path::to_owned);
    let path =
        env::join_paths(tools.into_iter().chain(env::split_paths(&env::var_os("PATH").unwrap())));
    let script = examples(section(heading), "sh").concat();

    for (app, print) in [(App::at(fresh_database()), "--print"), (version_1(), "--print --from 1")]
    {
        prepare(&app);
        let mut shell = without_settings("sh");
        shell.args(["-exc", &script.replace("--print", print)]).current_dir(app.dir());
        shell.env("PATH", path.as_ref().unwrap()).env("DATABASE_URL", &app.url);
        Process::spawn(shell.env("npm_config_offline", "true")).wait().ok();
        Catalog::read(&app, &Schema::default()).assert_is(&EXPECTED);
        assert_eq!(app.json("migrate")["found"], VERSION);
        app.enqueue("q", "k", "a");
    }
}

/// The same in a copy of the tool's project, whose `migration` has the section's code.
fn follow_in_project(tool: &str, migration: Option<(&str, &str)>) {
    let projects = Path::new(CHECKOUT).join("examples/migrations");
    let project = projects.join(format!("with_{}", tool.to_lowercase()));
    assert!(projects.join("node_modules").exists(), "run scripts/install-test-tools");
    if let Some((language, file)) = migration {
        let code = examples(section(tool), language)[0];
        assert!(fs::read_to_string(project.join(file)).unwrap().contains(code), "{code}");
    }
    follow(tool, |app| {
        let mut copy = Command::new("cp");
        copy.arg("-R").args([&project.join("."), &projects.join("package.json"), app.dir()]);
        Process::spawn(&mut copy).wait().ok();
        symlink(projects.join("node_modules"), app.dir().join("node_modules")).unwrap();
    });
}

#[test]
fn sendoff_itself() {
    follow("Install the schema", |_| {});
}

#[test]
fn psql() {
    follow("psql", |_| {});
}

#[test]
fn knex() {
    follow_in_project("Knex", Some(("js", "migrations/0001_sendoff.js")));
}

#[test]
fn drizzle() {
    follow_in_project("Drizzle", None);
}
