//! Finds an installed PostgreSQL server.

use std::ops::RangeInclusive;
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::{env, fs, iter};

use crate::error::{At, Error};

pub(crate) const SUPPORTED: RangeInclusive<u32> = 14..=18;

/// Finds the folder of binaries whose version suits the data directory, which need not exist yet.
pub(crate) fn find(data: &Path) -> Result<PathBuf, Error> {
    let written_by =
        fs::read_to_string(data.join("PG_VERSION")).ok().map(|text| text.trim().to_owned());
    match (find_version(written_by.as_deref())?, written_by) {
        (Some(dir), _) => path::absolute(&dir).at(dir),
        (None, Some(major)) => Err(Error::OtherVersion { data: data.to_owned(), major }),
        (None, None) => Err(not_installed()),
    }
}

/// Finds the folder of binaries of this major version, or else of any that is supported.
pub(crate) fn find_version(wanted: Option<&str>) -> Result<Option<PathBuf>, Error> {
    let fits = |major: u32| wanted.is_none_or(|wanted| wanted == major.to_string());
    match env::var_os("SENDOFF_PG_BIN").filter(|dir| !dir.is_empty()).map(PathBuf::from) {
        Some(dir) => {
            let major = supported_version(&dir).ok_or_else(|| Error::WrongBinDir(dir.clone()))?;
            Ok(fits(major).then_some(dir))
        }
        None => Ok(candidates().find(|dir| supported_version(dir).is_some_and(fits))),
    }
}

fn candidates() -> impl Iterator<Item = PathBuf> {
    let on_path: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    let configured = iter::once_with(|| output_of(Path::new("pg_config"), "--bindir")).flatten();
    let packaged = SUPPORTED.rev().flat_map(|major| {
        [
            format!("/usr/lib/postgresql/{major}/bin"),
            format!("/usr/pgsql-{major}/bin"),
            format!("/usr/libexec/postgresql{major}"),
            format!("/opt/homebrew/opt/postgresql@{major}/bin"),
            format!("/usr/local/opt/postgresql@{major}/bin"),
            format!("/Applications/Postgres.app/Contents/Versions/{major}/bin"),
        ]
    });
    on_path.into_iter().chain(configured.chain(packaged).map(PathBuf::from))
}

fn supported_version(dir: &Path) -> Option<u32> {
    if !["initdb", "psql"].iter().all(|program| dir.join(program).is_file()) {
        return None;
    }
    // As in "postgres (PostgreSQL) 15.8 (Debian 15.8-1)" or "postgres (PostgreSQL) 18beta1".
    let banner = output_of(&dir.join("postgres"), "--version")?;
    let major =
        banner.split(|c: char| !c.is_ascii_digit()).find_map(|digits| digits.parse().ok())?;
    SUPPORTED.contains(&major).then_some(major)
}

fn output_of(program: &Path, argument: &str) -> Option<String> {
    let output = Command::new(program).arg(argument).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

pub(crate) fn not_installed() -> Error {
    let install = [
        ("/etc/debian_version", "run `sudo apt-get install postgresql`"),
        ("/etc/redhat-release", "run `sudo dnf install postgresql-server`"),
        ("/etc/alpine-release", "run `sudo apk add postgresql`"),
        ("/etc/arch-release", "run `sudo pacman -S postgresql`"),
        ("/System/Library/CoreServices", "run `brew install postgresql@18`"),
    ]
    .into_iter()
    .find(|(marker, _)| Path::new(marker).exists())
    .map_or("see https://www.postgresql.org/download/", |(_, advice)| advice);
    Error::NotInstalled { install }
}
