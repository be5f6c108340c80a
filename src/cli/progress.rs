//! Shows a wait: a bar for each pull on a terminal, and a line for each change elsewhere.

use std::collections::BTreeMap;

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use crate::api::{PullRow, text};

const BAR: &str = "{prefix} {bar:30} {binary_bytes:>11}/{binary_total_bytes:<11} {wide_msg}";

/// What is on standard error now. Its bars are cleared when it is dropped.
#[derive(Default)]
pub struct Display {
    terminal: MultiProgress,
    /// By node and image.
    bars: BTreeMap<(String, String), ProgressBar>,
    last_line: String,
}

impl Display {
    pub fn show(&mut self, message: &str, rows: &[PullRow]) {
        let mut line = text::clip(message, 1000);
        if !self.terminal.is_hidden() {
            self.draw(rows);
        } else if !rows.is_empty() {
            line = format!("{line}; pulling {}", PullRow::column(rows));
        }
        if line != self.last_line && !line.is_empty() {
            self.terminal.suspend(|| eprintln!("{line}"));
            self.last_line = line;
        }
    }

    fn draw(&mut self, rows: &[PullRow]) {
        let mut earlier = std::mem::take(&mut self.bars);
        for row in rows {
            let key = (row.node.clone(), row.image.clone());
            let bar = earlier.remove(&key).unwrap_or_else(|| {
                let style = ProgressStyle::with_template(BAR).unwrap_or_else(|_| ProgressStyle::default_bar());
                let bar = ProgressBar::hidden().with_style(style.progress_chars("=> "));
                self.terminal.add(bar.with_prefix(row.node.clone()).with_message(text::clip(&row.image, 600)))
            });
            bar.set_length(row.bytes_total.max(1));
            bar.set_position(row.bytes_done);
            self.bars.insert(key, bar);
        }
        earlier.values().for_each(ProgressBar::finish_and_clear);
    }
}

impl Drop for Display {
    fn drop(&mut self) {
        self.bars.values().for_each(ProgressBar::finish_and_clear);
    }
}
