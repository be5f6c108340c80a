//! The admission check. The same scenarios run against a stand-in, or with `make test-kueue`, against a real Kueue.

mod alone;
mod check;
mod owners;
mod parking;
mod placeholders;
mod pools;
mod tenants;
mod verdicts;
