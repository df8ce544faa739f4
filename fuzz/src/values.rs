//! Short values: numbers with units, times, patterns, tokens, connection strings and what the
//! database is sent or answers.

use std::{collections::BTreeSet, time::Duration};

use jiff::{SignedDuration, Timestamp};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use sendoff::{
    DriverError, EnqueueError, Enqueued, Refusal, Target, parse_traceparent,
    postgres::operations::{Cursor, Moment},
    store::{Activity, Timing, Token},
};
use sendoff_core::text::{parse_duration, parse_rate, parse_size, parse_time};
use sendoff_core::{MAX_DURATION, RangeSet, patterns_overlap, topic_matches};

use crate::{CANARY, assert_safe, fields, has_canary};

#[track_caller]
fn assert_close(ours: f64, theirs: f64, slack: f64) {
    assert!((ours - theirs).abs() <= slack + ours * 1e-12, "{ours} is not {theirs}");
}

/// Checks that a duration is within its bound, survives printing and parsing, and matches jiff's
/// reading.
pub(crate) fn duration(input: &[u8]) {
    let [text] = fields(input);
    let ours = match parse_duration(&text) {
        Ok(duration) => duration,
        Err(error) => return assert_quoted(&error.to_string()),
    };
    assert!(ours <= MAX_DURATION);
    let again = parse_duration(&format!("{}s", ours.as_secs_f64())).unwrap();
    assert_close(ours.as_secs_f64(), again.as_secs_f64(), 2e-9);
    if let Ok(theirs) = text.trim().parse::<SignedDuration>() {
        assert_close(ours.as_secs_f64(), theirs.as_secs_f64(), 2e-9);
    }
}

/// Checks that a rate is finite, positive, equal to its count over its period, and survives printing.
pub(crate) fn rate(input: &[u8]) {
    let [text] = fields(input);
    let ours = match parse_rate(&text) {
        Ok(rate) => rate,
        Err(error) => return assert_quoted(&error.to_string()),
    };
    assert!(ours.is_finite() && ours > 0.0);
    assert_eq!(parse_rate(&format!("{ours}/s")), Ok(ours));
    let (count, period) = text.split_once('/').unwrap();
    if let Ok(period) = parse_duration(period).or_else(|_| parse_duration(&format!("1{period}"))) {
        assert_close(count.trim().parse::<f64>().unwrap() / ours, period.as_secs_f64(), 2e-9);
    }
}

/// Checks that a size is its number times its unit, and survives printing.
pub(crate) fn size(input: &[u8]) {
    let [text] = fields(input);
    let ours = match parse_size(&text) {
        Ok(size) => size,
        Err(error) => return assert_quoted(&error.to_string()),
    };
    assert_eq!(parse_size(&format!("{ours}B")), Ok(ours));
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit());
    let number: usize = text.strip_suffix(unit).unwrap().parse().unwrap();
    assert_eq!(number.checked_mul(parse_size(&format!("1{unit}")).unwrap()), Some(ours));
}

/// Checks that a time survives each form that we print, and that our two RFC 3339 parsers agree.
pub(crate) fn time(input: &[u8]) {
    let [text] = fields(input);
    let moment = text.parse::<Moment>().ok();
    match parse_time(&text) {
        Ok(time) => {
            assert_eq!(parse_time(&time.to_string()), Ok(time));
            assert!(time >= "0001-01-01T00:00Z".parse::<Timestamp>().unwrap());
            assert!(moment.is_none_or(|moment| moment == time.into()));
        }
        Err(error) => assert_quoted(&error.to_string()),
    }
    // Enqueue refuses a time past the year 9999.
    let last: Moment = "9999-12-31T23:59:59.999999Z".parse().unwrap();
    if let Some(moment) =
        sendoff_postgres::operations::parse_moment(&text).ok().filter(|&moment| moment <= last)
    {
        assert_eq!(sendoff_postgres::operations::parse_moment(&moment.to_string()), Ok(moment));
    }
}

fn assert_quoted(error: &str) {
    assert!(!error.contains(char::is_control), "{error:?}");
}

/// Checks topic patterns against a textbook matcher, which tracks every prefix of the topic.
pub(crate) fn pattern(input: &[u8]) {
    let [pattern, topic] = fields(&input[..input.len().min(512)]);
    let mut reached = vec![false; topic.len() + 1];
    reached[0] = true;
    for wanted in pattern.bytes() {
        if wanted == b'*' {
            (1..reached.len()).for_each(|at| reached[at] |= reached[at - 1]);
        } else {
            let next =
                reached.iter().zip(topic.bytes()).map(|(&so_far, byte)| so_far && byte == wanted);
            reached = [false].into_iter().chain(next).collect();
        }
    }
    assert_eq!(topic_matches(&pattern, &topic), reached[topic.len()]);
}

/// Checks whether two patterns share a topic against a search of every pair of their prefixes.
pub(crate) fn overlap(input: &[u8]) {
    let [a, b] = fields(&input[..input.len().min(256)]);
    let mut reached = vec![vec![false; b.len() + 2]; a.len() + 2];
    reached[0][0] = true;
    for (i, j) in (0..=a.len()).flat_map(|i| (0..=b.len()).map(move |j| (i, j))) {
        let (so_far, next) = (reached[i][j], [a.as_bytes().get(i), b.as_bytes().get(j)]);
        if next.contains(&Some(&b'*')) {
            reached[i + 1][j] |= so_far;
            reached[i][j + 1] |= so_far;
        } else {
            reached[i + 1][j + 1] |= so_far && next[0] == next[1];
        }
    }
    let theirs = reached[a.len()][b.len()];
    assert_eq!((patterns_overlap(&a, &b), patterns_overlap(&b, &a)), (theirs, theirs));
}

/// Checks that a claim's token survives printing, and being split into its parts.
pub(crate) fn claim(input: &[u8]) {
    let [text] = fields(input);
    if let Ok(token) = text.parse::<Token>() {
        assert_eq!(Token::new(token.offer(), token.secret()), token);
        assert_eq!((token.to_string().len(), token.to_string().parse()), (32, Ok(token)));
    }
}

/// Checks a `traceparent` against the W3C's grammar, by the position of each character.
pub(crate) fn traceparent(input: &[u8]) {
    let [text] = fields(input);
    let theirs = text.trim().split_at_checked(55).filter(|(head, rest)| {
        let fits = |(at, c): (usize, char)| match at {
            2 | 35 | 52 => c == '-',
            _ => matches!(c, '0'..='9' | 'a'..='f'),
        };
        head.char_indices().all(fits)
            && !head.starts_with("ff")
            && (rest.is_empty() || !head.starts_with("00") && rest.starts_with('-'))
            && [&head[3..35], &head[36..52]].iter().all(|id| id.contains(|c| c != '0'))
    });
    let is_odd = ['1', '3', '5', '7', '9', 'b', 'd', 'f'];
    assert_eq!(
        parse_traceparent(&text)
            .map(|span| (format!("{}-{}", span.trace_id(), span.span_id()), span.is_sampled())),
        theirs.map(|(head, _)| (head[3..52].to_owned(), head.ends_with(is_odd))),
    );
}

/// Checks that a packed histogram adds up as it is read, and has each time in a bucket that spans it.
pub(crate) fn activity(input: &[u8]) {
    let [text] = fields(input);
    let times: Vec<u64> = text.split(',').filter_map(|micros| micros.parse().ok()).collect();
    let mut once = Activity::default();
    times.iter().for_each(|&micros| once.time(Timing::Latency, Duration::from_micros(micros)));
    let twice = Activity::unpack(&Vec::from_iter(once.packed().chain(once.packed())));

    assert_eq!(twice.count(Timing::Latency), 2 * times.len() as u64);
    let buckets: Vec<_> = twice.histogram(Timing::Latency).collect();
    let doubled = once.histogram(Timing::Latency).map(|(span, count)| (span, 2 * count));
    assert_eq!(buckets, Vec::from_iter(doubled));
    for time in times.into_iter().map(|micros| micros as f64) {
        assert!(
            buckets.iter().any(|(it, count)| *count > 0 && (it.start..=it.end).contains(&time))
        );
    }
}

/// Checks that any id, even one that looks like the text around it, is read back whole from the
/// database's answers and refusals.
pub(crate) fn refusal(input: &[u8]) {
    let [id] = fields(input);
    let answer: Enqueued = format!("t {id}").parse().unwrap();
    assert_eq!((answer.duplicate, &answer.id), (true, &id));

    let read = |sqlstate: &str, text: String| {
        let error = DriverError::new("refused", Some((sqlstate.into(), text)));
        match EnqueueError::from(error) {
            EnqueueError::Refused { index, refusal } => Some((index, refusal)),
            _ => None,
        }
    };
    assert_eq!(
        read("SD017", format!("id has been given before: {id}")),
        Some((None, Refusal::IdGivenBefore { id: id.clone() }))
    );
    assert_eq!(
        read("SD019", format!("message 3: idempotency_key was used before: message {id} has it")),
        Some((Some(2), Refusal::KeyUsedBefore { first_id: id }))
    );
}

/// Checks that a cursor survives printing and parsing.
pub(crate) fn cursor(input: &[u8]) {
    let [text] = fields(input);
    if let Ok(cursor) = text.parse::<Cursor>() {
        assert_eq!(cursor.to_string().parse(), Ok(cursor));
    }
}

/// Checks that no output shows the password, however badly it is quoted, and that a properly quoted
/// name and password mean the same in a URL as in `key=value` pairs.
pub(crate) fn connection(input: &[u8]) {
    if has_canary(input) {
        return;
    }
    let show = |text: &str| {
        let target = Target::parse_with_env(text, |_| None);
        let shown = target.map(|target| target.to_string()).map_err(|error| error.to_string());
        assert_safe(shown.as_ref().unwrap_or_else(|error| error));
        shown
    };
    let [text] = fields(input);
    _ = show(&text);
    _ = show(&format!("postgres://app:{CANARY}{text}@db/shop"));
    _ = show(&format!("password={CANARY}{text}"));

    let [user, password, name] = fields(input).map(|field| format!("{}x", field.replace('\0', "")));
    let [u, p, n] =
        [&user, &password, &name].map(|text| utf8_percent_encode(text, NON_ALPHANUMERIC));
    let expected = Ok(format!("db:6432/{}", name.replace(char::is_control, " ")));
    assert_eq!(show(&format!("postgres://{u}:{p}@db:6432/{n}")), expected);
    assert_eq!(show(&format!("postgresql://?password={p}&port=6432&dbname={n}&host=db")), expected);
    let [u, p, n] =
        [user, password, name].map(|text| text.replace('\\', r"\\").replace('\'', r"\'"));
    assert_eq!(
        show(&format!("user='{u}' password = '{p}' dbname='{n}' host=db port=6432")),
        expected
    );
}

/// Checks that an array literal parses as JSON apart from its brackets, and that a set's ranges
/// hold exactly its members.
pub(crate) fn wire(input: &[u8]) {
    let [text] = fields(input);
    let numbers: Vec<i64> = text.split(',').filter_map(|number| number.parse().ok()).collect();
    let json = |literal: String| literal.replace('{', "[").replace(['}', ')'], "]");
    let literal = json(crate::wire::literal(numbers.iter().copied()));
    assert_eq!(serde_json::from_str::<Vec<i64>>(&literal).unwrap(), numbers);

    let members: BTreeSet<_> =
        numbers.iter().copied().filter(|&number| number < i64::MAX).collect();
    let set: RangeSet = numbers.into_iter().filter(|number| members.contains(number)).collect();
    let pairs: Vec<[i64; 2]> = serde_json::from_str(&json(set.to_string())).unwrap();
    assert!(pairs.iter().flat_map(|&[low, high]| low..high).eq(members));
    assert!(pairs.is_sorted_by(|one, next| one[1] < next[0]));
    assert_eq!(crate::wire::ranges(pairs.concat()), set);
}
