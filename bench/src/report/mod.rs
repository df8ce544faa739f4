//! Medians and ratios, as tables, JSON or a chart.

mod chart;

use std::fmt;

use comfy_table::{CellAlignment, Table, presets::ASCII_MARKDOWN};
use serde::Serialize;

pub(crate) use self::chart::Chart;
use crate::{
    contestants::SENDOFF,
    scenarios::{Figure, Plan},
};

/// How one contestant fared in one scenario.
#[derive(Serialize)]
pub(crate) struct Entry {
    pub(crate) contestant: &'static str,
    pub(crate) messages: usize,
    #[serde(flatten)]
    pub(crate) outcome: Outcome,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Outcome {
    /// For each run, a value for each of the scenario's figures.
    Runs(Vec<Vec<f64>>),
    Declined(&'static str),
    Failed(String),
}

#[derive(Serialize)]
pub(crate) struct Report {
    postgresql: i32,
    cores: usize,
    optimised: bool,
    scenarios: Vec<Section>,
}

#[derive(Serialize)]
struct Section {
    name: &'static str,
    title: &'static str,
    figures: &'static [Figure],
    results: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    entry: Entry,
    summaries: Vec<Summary>,
}

#[derive(Serialize)]
struct Summary {
    median: f64,
    min: f64,
    max: f64,
    /// Sendoff's median over this one.
    ratio: Option<f64>,
}

/// The value that `share` of the sorted values lie below, interpolated between neighbours.
pub(crate) fn quantile(sorted: &[f64], share: f64) -> f64 {
    let rank = share * (sorted.len() - 1) as f64;
    let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
    below + (above - below) * rank.fract()
}

impl Entry {
    fn summary(&self, figure: usize) -> Option<Summary> {
        let Outcome::Runs(runs) = &self.outcome else { return None };
        let mut values: Vec<f64> = runs.iter().map(|run| run[figure]).collect();
        values.sort_by(f64::total_cmp);
        let [min, median, max] = [0.0, 0.5, 1.0].map(|share| quantile(&values, share));
        Some(Summary { median, min, max, ratio: None })
    }
}

impl Report {
    pub(crate) fn new(postgresql: i32) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self { postgresql, cores, optimised: !cfg!(debug_assertions), scenarios: Vec::new() }
    }

    pub(crate) fn add(&mut self, plan: Plan, entries: Vec<Entry>) {
        let Plan { name, title, figures, .. } = plan;
        let sendoff = entries.iter().find(|entry| entry.contestant == SENDOFF);
        let ours: Vec<_> = (0..figures.len()).map(|i| Some(sendoff?.summary(i)?.median)).collect();
        let row = |entry: Entry| {
            let summaries = ours.iter().enumerate().filter_map(|(figure, ours)| {
                let theirs = entry.summary(figure)?;
                let ours = ours.filter(|_| entry.contestant != SENDOFF);
                Some(Summary { ratio: ours.map(|ours| ours / theirs.median), ..theirs })
            });
            Row { summaries: summaries.collect(), entry }
        };
        let results = entries.into_iter().map(row).collect();
        self.scenarios.push(Section { name, title, figures, results });
    }

    pub(crate) fn has_failures(&self) -> bool {
        let mut rows = self.scenarios.iter().flat_map(|section| &section.results);
        rows.any(|row| matches!(row.entry.outcome, Outcome::Failed(_)))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let build = if self.optimised { "release" } else { "UNOPTIMISED" };
        writeln!(f, "PostgreSQL {}, {} cores, {build} build", self.postgresql, self.cores)?;
        self.scenarios.iter().try_for_each(|section| write!(f, "\n{section}"))
    }
}

impl fmt::Display for Section {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut header = vec!["contestant", "messages"];
        header
            .extend(self.figures.iter().flat_map(|figure| [figure.unit, "range", "Sendoff ÷ it"]));
        let mut table = Table::new();
        table.load_preset(ASCII_MARKDOWN).set_header(header);
        for column in table.column_iter_mut().skip(1) {
            column.set_cell_alignment(CellAlignment::Right);
        }

        let mut notes = Vec::new();
        for Row { entry, summaries } in &self.results {
            let name = entry.contestant;
            match &entry.outcome {
                Outcome::Runs(_) => {
                    let figures = summaries.iter().zip(self.figures);
                    let cells =
                        figures.flat_map(|(summary, figure)| summary.cells(figure.decimals));
                    table.add_row(
                        [name.into(), entry.messages.to_string()].into_iter().chain(cells),
                    );
                }
                Outcome::Declined(reason) => notes.push(format!("{name} takes no part: {reason}")),
                Outcome::Failed(error) => {
                    table.add_row([name, "FAILED"]);
                    notes.push(format!("{name} FAILED: {error}"));
                }
            }
        }
        writeln!(f, "{}: {}\n{table}", self.name, self.title)?;
        notes.iter().try_for_each(|note| writeln!(f, "  {note}"))
    }
}

impl Summary {
    fn cells(&self, decimals: usize) -> [String; 3] {
        let Self { median, min, max, ratio } = self;
        [
            format!("{median:.decimals$}"),
            format!("{min:.decimals$}–{max:.decimals$}"),
            ratio.map_or_else(String::new, |ratio| format!("{ratio:.2}×")),
        ]
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::run::Workload;

    fn report(outcomes: [(&'static str, Outcome); 2]) -> Report {
        let (figures, workload) = (&[Figure::RATE], Workload::default());
        let entries =
            outcomes.map(|(contestant, outcome)| Entry { contestant, messages: 9, outcome });
        let mut report = Report::new(15);
        report
            .add(Plan { name: "drain", title: "", figures, messages: 9, workload }, entries.into());
        report
    }

    fn runs(values: &[f64]) -> Outcome {
        Outcome::Runs(values.iter().map(|&value| vec![value]).collect())
    }

    #[test]
    fn the_ratio_is_sendoffs_median_over_the_peers() {
        let report = report([(SENDOFF, runs(&[90.0, 10.0, 30.0])), ("peer", runs(&[16.0, 8.0]))]);
        let peer = &serde_json::to_value(&report).unwrap()["scenarios"][0]["results"][1];
        let summary = json!({"median": 12.0, "min": 8.0, "max": 16.0, "ratio": 2.5});
        assert_eq!(peer["summaries"], json!([summary]));
        assert!(report.to_string().contains("2.50×"));
        assert!(!report.has_failures());
    }

    #[test]
    fn a_charts_bars_are_in_proportion() {
        let chart = Chart(&report([(SENDOFF, runs(&[90.0])), ("peer", runs(&[30.0]))])).to_string();
        assert!(chart.contains(r#"class="ours" x="100" y="30" width="150""#), "{chart}");
        assert!(chart.contains(r#"class="peer" x="100" y="48" width="50""#), "{chart}");
    }

    #[test]
    fn a_failure_is_shown_with_its_cause() {
        let report = report([(SENDOFF, runs(&[1.0])), ("peer", Outcome::Failed("no npm".into()))]);
        assert!(report.to_string().contains("peer FAILED: no npm"));
        assert!(report.has_failures());
    }
}
