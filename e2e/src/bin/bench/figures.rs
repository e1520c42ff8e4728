//! The results: shown as they come, and kept as JSON and as a chart.

use std::{fmt::Write, fs, path::PathBuf};

use anyhow::Result;
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Upstream,
    Ours,
}

/// For each, less is better.
struct Figure {
    name: String,
    unit: &'static str,
    /// Each side's, in the order taken.
    samples: [Vec<f64>; 2],
}

impl Figure {
    fn median(&self, side: Side) -> Option<f64> {
        let mut samples = self.samples[side as usize].clone();
        samples.sort_by(f64::total_cmp);
        samples.get(samples.len() / 2).copied()
    }

    fn ratio(&self) -> Option<f64> {
        Some(self.median(Side::Upstream)? / self.median(Side::Ours)?).filter(|ratio| ratio.is_finite())
    }

    fn show(&self, side: Side) -> String {
        self.median(side)
            .map(|value| format!("{} {}", rounded(value), self.unit).trim_end().to_owned())
            .unwrap_or_default()
    }
}

pub struct Figures {
    all: Vec<Figure>,
    folder: PathBuf,
}

impl Figures {
    pub fn new(folder: PathBuf) -> Self {
        Self { all: Vec::new(), folder }
    }

    /// A figure that is noted again counts by its median. The files are rewritten each time, so that a run that is
    /// cut short leaves what it has.
    pub fn note(&mut self, side: Side, name: &str, value: f64, unit: &'static str) -> Result<()> {
        eprintln!("{side:?}: {name}: {} {unit}", rounded(value));
        if !self.all.iter().any(|figure| figure.name == name) {
            self.all.push(Figure { name: name.into(), unit, samples: Default::default() });
        }
        self.all
            .iter_mut()
            .filter(|figure| figure.name == name)
            .for_each(|figure| figure.samples[side as usize].push(value));
        let entry = |it: &Figure| {
            json!({
                "figure": it.name,
                "unit": it.unit,
                "upstream": it.median(Side::Upstream),
                "outrigger": it.median(Side::Ours),
                "ratio": it.ratio(),
                "samples": {"upstream": it.samples[0], "outrigger": it.samples[1]},
            })
        };
        fs::create_dir_all(&self.folder)?;
        fs::write(self.folder.join("bench.json"), format!("{:#}\n", self.all.iter().map(entry).collect::<Value>()))?;
        Ok(fs::write(self.folder.join("bench.svg"), self.chart()?)?)
    }

    pub fn table(&self) -> String {
        let row = |it: &Figure| {
            format!(
                "| {} | {} | {} | {} |",
                it.name,
                it.show(Side::Upstream),
                it.show(Side::Ours),
                it.ratio().map(rounded).unwrap_or_default()
            )
        };
        let head = ["| Figure | Upstream | Outrigger | Ratio |", "|---|---|---|---|"].map(String::from);
        head.into_iter().chain(self.all.iter().map(row)).collect::<Vec<_>>().join("\n")
    }

    /// A pair of bars for each figure, scaled to the larger.
    fn chart(&self) -> Result<String> {
        let compares = self.all.iter().any(|figure| figure.ratio().is_some());
        let (mut body, mut top) = (String::new(), 30);
        for figure in self.all.iter().filter(|figure| !compares || figure.ratio().is_some()) {
            writeln!(body, r#"<text x="10" y="{}">{}</text>"#, top + 16, figure.name)?;
            let largest = [Side::Upstream, Side::Ours]
                .into_iter()
                .filter_map(|side| figure.median(side))
                .fold(f64::MIN_POSITIVE, f64::max);
            for (side, colour) in [(Side::Upstream, "#999"), (Side::Ours, "#0a6")] {
                let width = 300. * figure.median(side).unwrap_or_default() / largest;
                writeln!(body, r#"<rect x="420" y="{top}" width="{width:.1}" height="11" fill="{colour}"/>"#)?;
                writeln!(body, r#"<text x="{:.1}" y="{}">{}</text>"#, 425. + width, top + 10, figure.show(side))?;
                top += 12;
            }
            top += 8;
        }
        Ok(format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"820\" height=\"{top}\" font-family=\"sans-serif\" font-size=\"11\">\n\
            <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n\
            <text x=\"420\" y=\"16\">Grey: upstream. Green: Outrigger. Shorter is better.</text>\n{body}</svg>\n"
        ))
    }
}

/// To about three digits.
fn rounded(value: f64) -> String {
    format!("{value:.*}", [100., 10.].into_iter().filter(|bound| value < *bound).count())
}

#[expect(clippy::cast_precision_loss, reason = "counts here are far below 2^52")]
pub fn real(count: usize) -> f64 {
    count as f64
}
