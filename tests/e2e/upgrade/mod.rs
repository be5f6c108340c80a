//! Upgrades from earlier releases.

mod capture;
mod live;
mod stored;

/// What the previous release stored, and its values and samples.
const PREVIOUS: &str = "tests/fixtures/stored-v2";
/// The same of every release, since an object stays as it was written until it changes. `tests/upgrade.rs` reads them too.
const RELEASES: [&str; 2] = ["tests/fixtures/stored-v1", PREVIOUS];
