//! Formats numbers, times and names for the templates.

use base64::prelude::{BASE64_STANDARD, Engine};
use sendoff::{State, jiff::Timestamp, postgres::operations::Moment};
use sendoff_core::text::format_rate;

pub(crate) trait Count {
    /// `12,345`
    fn grouped(&self) -> String;
    /// `1 lane`, `2 lanes`
    fn of(&self, noun: &str) -> String;
}

impl<T: Copy + TryInto<i64>> Count for T {
    fn grouped(&self) -> String {
        let number = (*self).try_into().unwrap_or(i64::MAX);
        let mut text = number.unsigned_abs().to_string();
        for at in (1..text.len()).rev().skip(2).step_by(3) {
            text.insert(at, ',');
        }
        if number < 0 { format!("-{text}") } else { text }
    }

    fn of(&self, noun: &str) -> String {
        let number = self.grouped();
        format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
    }
}

pub(crate) trait Measure {
    /// A number to about three significant figures: `0.25`, `12.5`, `1.25k`.
    fn figure(&self) -> String;
    /// Events per second: `12.5/s`. A low rate is shown per minute or per hour.
    fn rate(&self) -> String;
    /// A rate that was set, exactly and as it would be typed: `100/h`.
    fn limit(&self) -> String;
    /// A duration given in seconds: `250ms`, `1h 2m`.
    fn seconds(&self) -> String;
    /// A duration given in milliseconds.
    fn millis(&self) -> String;
}

impl Measure for f64 {
    fn figure(&self) -> String {
        let mut units = [(1e9, "G"), (1e6, "M"), (1e3, "k")].into_iter();
        let (size, unit) = units.find(|(size, _)| *self >= size * 0.9995).unwrap_or((1.0, ""));
        let value = self / size;
        let scale = [100.0, 10.0, 1.0][usize::from(value >= 10.0) + usize::from(value >= 100.0)];
        format!("{}{unit}", (value * scale).round() / scale)
    }

    fn rate(&self) -> String {
        match *self {
            rate if rate == 0.0 || rate >= 0.1 => format!("{}/s", rate.figure()),
            rate if rate * 60.0 >= 0.1 => format!("{}/m", (rate * 60.0).figure()),
            rate => format!("{}/h", (rate * 3600.0).figure()),
        }
    }

    fn limit(&self) -> String {
        format_rate(*self)
    }

    fn seconds(&self) -> String {
        let whole = self.round() as u64;
        let pair = |size: u64, unit, part: u64, lesser| match whole % size / part {
            0 => format!("{}{unit}", whole / size),
            rest => format!("{}{unit} {rest}{lesser}", whole / size),
        };
        match whole {
            _ if *self <= 0.0 => "0s".into(),
            _ if *self < 0.01 => format!("{}ms", (self * 1e4).round() / 10.0),
            _ if *self < 0.9995 => format!("{:.0}ms", self * 1e3),
            ..10 => format!("{}s", (self * 10.0).round() / 10.0),
            10..60 => format!("{whole}s"),
            60..3600 => pair(60, "m", 1, "s"),
            3600..86400 => pair(3600, "h", 60, "m"),
            _ => pair(86400, "d", 3600, "h"),
        }
    }

    fn millis(&self) -> String {
        (self / 1e3).seconds()
    }
}

pub(crate) trait When {
    /// `5m ago`, `in 1h 59m`
    fn relative(&self) -> String;
    /// `2026-03-01 09:30:00 UTC`
    fn exact(&self) -> String;
}

impl When for Moment {
    fn relative(&self) -> String {
        let ahead = self.0.saturating_sub(Timestamp::now().as_microsecond()) / 1_000_000;
        let span = (ahead.abs() as f64).seconds();
        match ahead {
            0 => "now".into(),
            1.. => format!("in {span}"),
            _ => format!("{span} ago"),
        }
    }

    fn exact(&self) -> String {
        format!("{self:.0}").replace('T', " ").replace('Z', " UTC")
    }
}

pub(crate) trait Sentence {
    /// Capitalises the first letter, so that an error's text can stand as a sentence.
    fn capitalised(&self) -> String;
    /// Replaces underscores with spaces.
    fn spaced(&self) -> String;
}

impl Sentence for str {
    fn capitalised(&self) -> String {
        let mut chars = self.chars();
        chars.next().into_iter().flat_map(char::to_uppercase).chain(chars).collect()
    }

    fn spaced(&self) -> String {
        self.replace('_', " ")
    }
}

pub(crate) trait Body {
    /// A body as text, or in base64 if it is not UTF-8, and whether it is text.
    fn shown(&self, is_cut: bool) -> (String, bool);
}

impl Body for [u8] {
    fn shown(&self, is_cut: bool) -> (String, bool) {
        match str::from_utf8(self) {
            Ok(text) => (text.into(), true),
            // The cut can fall inside a character.
            Err(error) if is_cut && error.error_len().is_none() => {
                (String::from_utf8_lossy(self).into(), true)
            }
            Err(_) => (BASE64_STANDARD.encode(self), false),
        }
    }
}

/// The heading over a count of messages in a state. A relay claims messages shortly before it sends
/// them, so more can be `in_flight` than the concurrency allows.
pub(crate) fn heading(state: &str) -> String {
    if state == State::InFlight.name() {
        "In flight or next".into()
    } else {
        state.spaced().capitalised()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_short_and_round_into_the_next_unit() {
        let counts = [0_i64, 999, 1000, 200_000, -1_234_567].map(|count| count.grouped());
        assert_eq!(counts, ["0", "999", "1,000", "200,000", "-1,234,567"]);
        let rates = [0.0, 0.001, 0.05, 0.254, 12.54, 999.9, 1250.0].map(|rate| rate.rate());
        assert_eq!(rates, ["0/s", "3.6/h", "3/m", "0.25/s", "12.5/s", "1k/s", "1.25k/s"]);
        let limits = ["100/h", "50/s", "2.5/s", "90/m", "1/d", "20/m", "5000/s", "0.5/d"];
        let read_back = limits.map(|it| sendoff_core::text::parse_rate(it).unwrap().limit());
        assert_eq!(
            read_back,
            ["100/h", "50/s", "2.5/s", "1.5/s", "1/d", "20/m", "5000/s", "0.5/d"]
        );
        let soon = Moment(Timestamp::now().as_microsecond() + (119 * 60 + 50) * 1_000_000);
        assert_eq!(soon.relative(), "in 1h 59m");
        let spans = [0.00042, 0.25, 0.9999, 59.7, 3725.0, 90_000.0].map(|span| span.seconds());
        assert_eq!(spans, ["0.4ms", "250ms", "1s", "1m", "1h 2m", "1d 1h"]);
    }
}
