//! A report as an SVG picture: a panel of bars for each scenario that has peers.

use std::fmt::{self, Display};

use super::{Report, Section};
use crate::contestants::SENDOFF;

const COLUMNS: usize = 3;
const WIDTH: usize = 330;
/// The room for a contestant's name, and the length of the longest bar.
const NAME: usize = 100;
const BAR: f64 = 150.0;
const LINE: usize = 18;

const STYLE: &str = "text { font: 12px system-ui, sans-serif; fill: #1f2328 } .title { font-weight: 600 }
.unit { fill: #59636e } .page { fill: #fff } .peer { fill: #afb8c1 } .ours { fill: #0969da }
@media (prefers-color-scheme: dark) {
text { fill: #f0f6fc } .unit { fill: #9198a1 } .page { fill: #0d1117 } .peer { fill: #59636e } .ours { fill: #4493f8 } }";

pub(crate) struct Chart<'a>(pub(crate) &'a Report);

impl Display for Chart<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let has_peers = |section: &&Section| bars(section).iter().any(|(name, _)| *name != SENDOFF);
        let panels: Vec<_> = self.0.scenarios.iter().filter(has_peers).collect();
        let height =
            |row: &[&Section]| LINE * (3 + row.iter().map(|it| bars(it).len()).max().unwrap_or(0));
        let (width, total) =
            (COLUMNS * WIDTH, panels.chunks(COLUMNS).map(height).sum::<usize>() + LINE / 2);
        writeln!(
            f,
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {total}" role="img">"#
        )?;
        writeln!(
            f,
            "<title>Sendoff beside its peers: medians</title>\n<style>\n{STYLE}\n</style>"
        )?;
        writeln!(f, r#"<rect class="page" width="100%" height="100%"/>"#)?;
        let mut top = 0;
        for row in panels.chunks(COLUMNS) {
            for (column, section) in row.iter().enumerate() {
                writeln!(
                    f,
                    r#"<g transform="translate({} {})">"#,
                    column * WIDTH + LINE,
                    top + LINE / 2
                )?;
                panel(f, section)?;
                writeln!(f, "</g>")?;
            }
            top += height(row);
        }
        writeln!(f, "</svg>")
    }
}

/// Each contestant's median of the scenario's first figure.
fn bars(section: &Section) -> Vec<(&'static str, f64)> {
    let rows = section.results.iter();
    rows.filter_map(|row| Some((row.entry.contestant, row.summaries.first()?.median))).collect()
}

fn panel(f: &mut fmt::Formatter<'_>, section: &Section) -> fmt::Result {
    let (bars, figure) = (bars(section), &section.figures[0]);
    let longest = bars.iter().map(|&(_, value)| value).fold(f64::MIN_POSITIVE, f64::max);
    let better = if section.title.contains("lower is better") { ", lower is better" } else { "" };
    let (name, unit, decimals) = (section.name, figure.unit, figure.decimals);
    writeln!(
        f,
        r#"<text y="{LINE}"><tspan class="title">{name}</tspan> <tspan class="unit">{unit}{better}</tspan></text>"#
    )?;
    for ((name, value), y) in bars.into_iter().zip((2..).map(|line| line * LINE + 4)) {
        let (class, length) =
            (if name == SENDOFF { "ours" } else { "peer" }, (BAR * value / longest).ceil());
        writeln!(
            f,
            r#"<text y="{y}">{name}</text><rect class="{class}" x="{NAME}" y="{}" width="{length}" height="12"/><text x="{}" y="{y}">{value:.decimals$}</text>"#,
            y - 10,
            NAME + length as usize + 5,
        )?;
    }
    Ok(())
}
