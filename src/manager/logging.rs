//! The manager's log.

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// How each line of the log is written.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

pub fn init(level: Level, format: LogFormat) {
    // Libraries log requests and replies at their lower levels, and errors that Stowage reports with more context.
    let registry = tracing_subscriber::registry().with(Targets::new().with_target("stowage", level));
    let lines = tracing_subscriber::fmt::layer().with_target(false);
    match format {
        LogFormat::Text => registry.with(lines).init(),
        LogFormat::Json => registry.with(lines.json().flatten_event(true).with_current_span(false)).init(),
    }
}
