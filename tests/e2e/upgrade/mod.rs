//! Upgrades from the previous release.

mod capture;
mod live;
mod stored;

/// What the previous release stored, and its values and samples. `tests/upgrade.rs` reads them too.
const FIXTURES: &str = "tests/fixtures/stored-v1";
