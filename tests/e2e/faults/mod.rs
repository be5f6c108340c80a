//! Crashes, outages, failover, forgeries and limits. Tests marked `ignore` run in `make test-faults`.

mod alone {
    mod crashes;
    mod failover;
    mod limits;
    mod outages;
}
mod forgeries;
mod proxy;
mod scenarios;
