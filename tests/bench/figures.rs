//! Series of measurements, and the tables that they are reported in.

use std::fmt;

use crate::support::report;

pub const FOLDER: &str = "dist/bench";

#[derive(Clone, Debug, Default)]
pub struct Series(pub Vec<f64>);

impl Series {
    pub fn median(&self) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
    }

    pub fn range(&self) -> (f64, f64) {
        self.0.iter().fold((f64::MAX, f64::MIN), |(least, most), value| (least.min(*value), most.max(*value)))
    }

    /// Round by round.
    pub fn plus(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(a, b)| a + b).collect())
    }
}

impl fmt::Display for Series {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ((least, most), digits) = (self.range(), f.precision().unwrap_or(2));
        write!(f, "{:.digits$}", self.median())?;
        match self.0.len() {
            1 => f.write_str(" (1 run)"),
            runs => write!(f, " ({least:.digits$}–{most:.digits$}, {runs} runs)"),
        }
    }
}

pub fn rounds() -> usize {
    std::env::var("ROUNDS").map_or(3, |text| text.parse().ok().filter(|n| *n > 0).expect("ROUNDS must be 1 or more"))
}

/// Runs every method once a round. Each round starts one further on, so that no method always follows the same one.
pub fn alternate<const N: usize>(rounds: usize, methods: [&dyn Fn() -> f64; N]) -> [Series; N] {
    let mut series = [(); N].map(|()| Series::default());
    for round in 0..rounds {
        (0..N).map(|turn| (round + turn) % N).for_each(|index| series[index].0.push(methods[index]()));
    }
    series
}

#[derive(Clone, Copy)]
pub enum Goal {
    AtMost(f64),
    AtLeast(f64),
}

/// Markdown, printed as it grows so that a long run shows its progress. It is kept in `dist/bench` once it is whole.
pub struct Page {
    name: &'static str,
    text: String,
}

impl Page {
    pub fn new(name: &'static str) -> Self {
        report("");
        Self { name, text: String::new() }
    }

    pub fn table(&mut self, headings: &[&str]) {
        self.line(&format!("\n| {} |\n|{}", headings.join(" | "), "---|".repeat(headings.len())));
    }

    pub fn row(&mut self, what: &str, value: impl fmt::Display) {
        self.line(&format!("| {what} | {value} |"));
    }

    /// The page gets the figures. Whether they meet their goals is for whoever runs the benchmark.
    pub fn goals(&mut self, goals: &[(&str, f64, Goal)]) {
        self.table(&["in short", "measured"]);
        for (what, value, goal) in goals {
            let (words, is_met) = match goal {
                Goal::AtMost(limit) => (format!("at most {limit}"), value <= limit),
                Goal::AtLeast(limit) => (format!("at least {limit}"), value >= limit),
            };
            self.row(what, (value * 100.0).round() / 100.0);
            report(&format!("    the goal of {words} is {}", if is_met { "met" } else { "MISSED" }));
        }
    }

    fn line(&mut self, line: &str) {
        report(line);
        self.text.extend([line, "\n"]);
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            std::fs::write(format!("{FOLDER}/{}.md", self.name), format!("{}\n", self.text)).unwrap();
        }
    }
}
