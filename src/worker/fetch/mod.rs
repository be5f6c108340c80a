//! Brings layers to a node, from the registry or from peers, and serves them to other peers. See `docs/sharing.md`.

mod channel;
mod fetcher;
mod peers;
mod receiver;
pub mod scheduler;
mod server;
mod state;
#[cfg(test)]
mod tests;

pub use channel::Channel;
pub use fetcher::{Fetcher, Goal};
pub use peers::Peers;
pub use state::State;
