//! The recipes in `docs/installing.md`, with the real tools.

use std::{env, path::Path, sync::LazyLock};

use sendoff::Schema;
use sendoff_devdb::testing::{fresh_database, shared};
use sendoff_postgres::VERSION;

use crate::{
    catalog::Catalog,
    released::version_1,
    support::{App, Process, binary, examples, without_settings},
};

const PAGE: &str = include_str!("../../../../docs/installing.md");

/// It has the functions' bodies, so it shows if a tool has changed a character of them.
static EXPECTED: LazyLock<Catalog> =
    LazyLock::new(|| Catalog::read(&App::new(), &Schema::default()));

fn section(heading: &str) -> &'static str {
    PAGE.split_once(&format!("# {heading}\n")).unwrap().1.split("\n#").next().unwrap()
}

/// Follows a section's commands to install, and again with `--from 1` to upgrade.
fn follow(heading: &str) {
    let tools = [binary().parent().unwrap(), shared().bin_dir()].map(Path::to_owned);
    let path =
        env::join_paths(tools.into_iter().chain(env::split_paths(&env::var_os("PATH").unwrap())));
    let script = examples(section(heading), "sh").concat();

    for (app, print) in [(App::at(fresh_database()), "--print"), (version_1(), "--print --from 1")]
    {
        let mut shell = without_settings("sh");
        shell.args(["-exc", &script.replace("--print", print)]).current_dir(app.dir());
        shell.env("PATH", path.as_ref().unwrap()).env("DATABASE_URL", &app.url);
        Process::spawn(&mut shell).wait().ok();
        Catalog::read(&app, &Schema::default()).assert_is(&EXPECTED);
        assert_eq!(app.json("migrate")["found"], VERSION);
        app.enqueue("q", "k", "a");
    }
}

#[test]
fn sendoff_itself() {
    follow("Install the schema");
}

#[test]
fn psql() {
    follow("psql");
}
