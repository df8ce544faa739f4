//! Text that operators write and read: durations, sizes, rates, times, and escaping for display.

use std::time::Duration;

use jiff::{Timestamp, civil, fmt::rfc2822, tz::Offset};

use crate::MAX_DURATION;

/// Text that is not a duration, a size, a rate or a time. It says what to write instead.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} {problem}")]
pub struct InvalidValue {
    text: String,
    problem: String,
}

fn invalid(text: &str, problem: impl Into<String>) -> InvalidValue {
    InvalidValue { text: text.into(), problem: problem.into() }
}

/// Parses `"500ms"`, `"15s"`, `"1.5h"`, `"1h30m"` or `"3d"`, up to 100 years. A day is 24 hours.
pub fn parse_duration(text: &str) -> Result<Duration, InvalidValue> {
    let nanoseconds = nanoseconds(text).ok_or_else(|| {
        invalid(
            text,
            "is not a duration; write a number and ms, s, m, h or d, like \"15s\" or \"1h30m\"",
        )
    })?;
    if nanoseconds > MAX_DURATION.as_nanos() as f64 {
        return Err(invalid(text, "is too long; a duration can be at most 100 years (36525d)"));
    }
    Ok(Duration::from_nanos(nanoseconds.round() as u64))
}

/// Parses `"512B"`, `"16KiB"` or `"1MiB"` into bytes. `kB` and `MB` are powers of ten.
pub fn parse_size(text: &str) -> Result<usize, InvalidValue> {
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let units = [("B", 1), ("KiB", 1 << 10), ("MiB", 1 << 20), ("kB", 1000), ("MB", 1_000_000)];
    let unit = units.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(unit.trim()));
    let size = unit.and_then(|(_, bytes)| number.parse::<usize>().ok()?.checked_mul(bytes));
    size.ok_or_else(|| {
        invalid(text, "is not a size; write a whole number and B, KiB or MiB, like \"16KiB\"")
    })
}

/// Parses `"50/s"`, `"600/m"`, `"0.5/s"`, `"100/h"` or `"10/30s"` into a number a second.
pub fn parse_rate(text: &str) -> Result<f64, InvalidValue> {
    let rate = text.split_once('/').and_then(|(count, period)| {
        let period = unit(period.trim()).or_else(|| nanoseconds(period))?;
        Some(count.trim().parse::<f64>().ok()? / (period / 1e9))
    });
    match rate {
        Some(rate) if rate.is_finite() && rate > 0.0 => Ok(rate),
        Some(_) => Err(invalid(
            text,
            "is not a finite rate above zero; to stop a queue or tenant, pause it",
        )),
        None => {
            Err(invalid(text, "is not a rate; write one like \"50/s\", \"600/m\" or \"100/h\""))
        }
    }
}

/// Writes a rate as [`parse_rate`] reads it: in the shortest unit that gives at least 1 and,
/// if possible, no more than one decimal.
pub fn format_rate(per_second: f64) -> String {
    let counts = [(1.0, "s"), (60.0, "m"), (3600.0, "h"), (86400.0, "d")]
        .map(|(seconds, unit)| ((per_second * seconds) as f32, unit));
    let enough = || counts.into_iter().filter(|(count, _)| *count >= 1.0);
    let round = enough().find(|(count, _)| (count * 10.0).fract() == 0.0 && *count < 1e5);
    let (count, unit) = round.or_else(|| enough().next()).unwrap_or(counts[3]);
    format!("{count}/{unit}")
}

/// Parses a time with its offset: RFC 3339, as PostgreSQL, `git` or `date -R` print it, or with `UTC`.
pub fn parse_time(text: &str) -> Result<Timestamp, InvalidValue> {
    let Some(time) = timestamp(text.trim()) else {
        let problem = match text.trim().parse::<civil::DateTime>() {
            Ok(local) => {
                format!("has no offset; write \"{local}Z\" for UTC, or end it like +02:00")
            }
            Err(_) => "is not an unambiguous time; write year, month, day and offset, \
                       like \"2026-03-01T09:30:00Z\" or \"2026-03-01 09:30+02:00\""
                .into(),
        };
        return Err(invalid(text, problem));
    };
    if Offset::UTC.to_datetime(time).year() < 1 {
        return Err(invalid(text, "is outside the years 1 to 9999"));
    }
    Ok(time)
}

fn timestamp(text: &str) -> Option<Timestamp> {
    if let Ok(time) = text.parse() {
        return Some(time);
    }
    let (local, zone) = text.rsplit_once(' ')?;
    // Other names are ambiguous: CST is in America, China and Cuba.
    let offset = match zone.to_ascii_uppercase().as_str() {
        "UTC" | "GMT" | "Z" => "+0000",
        _ if zone.starts_with(['+', '-']) => zone,
        _ => return None,
    };
    let mail = || Some(rfc2822::parse(&format!("{local} {offset}")).ok()?.timestamp());
    format!("{}{offset}", local.trim_end()).parse().ok().or_else(mail)
}

fn nanoseconds(text: &str) -> Option<f64> {
    let is_number = |c: char| c.is_ascii_digit() || c == '.';
    let (mut rest, mut total, mut last_unit) = (text.trim(), None, f64::INFINITY);
    while !rest.is_empty() {
        let (number, after) = rest.split_at(rest.find(|c| !is_number(c))?);
        let (name, after) = after.split_at(after.find(is_number).unwrap_or(after.len()));
        // Each unit must be smaller than the last, so that a slip like "1m30m" is caught.
        last_unit = unit(name.trim()).filter(|&unit| unit < last_unit)?;
        *total.get_or_insert(0.0) += number.parse::<f64>().ok()? * last_unit;
        rest = after;
    }
    total
}

/// The length of a unit in nanoseconds.
fn unit(name: &str) -> Option<f64> {
    Some(match name {
        "ms" => 1e6,
        "s" | "sec" | "second" | "seconds" => 1e9,
        "m" | "min" | "minute" | "minutes" => 60e9,
        "h" | "hour" | "hours" => 3600e9,
        "d" | "day" | "days" => 86400e9,
        _ => return None,
    })
}

/// Replaces the characters that could move a cursor, recolour a terminal or reorder a line with
/// what `spell` makes of them.
pub fn escape(text: &str, spell: fn(char) -> String) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            escaped += &spell(c);
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// At most `max_chars` of some text, on one line. PostgreSQL would refuse a whole write for one NUL in it.
#[doc(hidden)]
pub fn storable(text: &str, max_chars: usize) -> String {
    let end = text.char_indices().nth(max_chars).map_or(text.len(), |(at, _)| at);
    escape(&text[..end], |_| " ".into())
}

/// The name in `known` that `written` is probably a misspelling of.
#[doc(hidden)]
pub fn nearest<'a>(written: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let written = written.to_lowercase();
    let scored =
        known.into_iter().map(|it| (strsim::jaro_winkler(&written, &it.to_lowercase()), it));
    scored.filter(|(score, _)| *score >= 0.8).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, it)| it)
}

/// For a line that does not parse: names a character in it that looks like another, or like none.
/// Such characters come with text that is pasted from a web page or a word processor.
#[doc(hidden)]
pub fn lookalike_hint(line: &str) -> Option<String> {
    line.chars().find_map(|c| {
        let name = match c {
            '\u{a0}' | '\u{202f}' | '\u{3000}' => "a special space",
            '\u{200b}' | '\u{2060}' | '\u{feff}' => "an invisible character",
            '\u{2018}' | '\u{2019}' | '\u{201c}'..='\u{201e}' => "a curly quote",
            _ => return None,
        };
        Some(format!("the line has {name} (U+{:04X}), so type it again", u32::from(c)))
    })
}
