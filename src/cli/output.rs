//! Results go to standard output, as a table or as JSON. Progress and warnings go to standard error.

use std::io::{ErrorKind, Write};

use jiff::Timestamp;
use serde::Serialize;
use tabwriter::TabWriter;

use crate::api::text;

/// How a command prints its result.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// A reader that has seen enough, such as `head`, is no error.
pub fn print(text: &str) -> Result<(), String> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(format!("cannot print: {error}")),
        _ => Ok(()),
    }
}

pub fn print_json(value: &impl Serialize) -> Result<(), String> {
    print(&format!("{:#}\n", serde_json::json!(value)))
}

/// Columns as kubectl aligns them. Names come from tenants, so no control character of theirs reaches the terminal.
pub fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut writer = TabWriter::new(Vec::new()).padding(3);
    for row in [headings.map(str::to_owned)].into_iter().chain(rows) {
        // Writing to memory cannot fail.
        let _ = writeln!(writer, "{}", row.map(|cell| text::clip(&cell, 600)).join("\t"));
    }
    String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).into_owned()
}

/// Such as `45s` or `3h`.
pub fn age(time: Timestamp, now: Timestamp) -> String {
    match now.duration_since(time).as_secs().max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}
