//! Makes a holder of a node that has an image without its layers. They come from other nodes or not at all.

use super::cri::Runtime;
use super::fetch::scheduler::Step;
use super::fetch::{Fetcher, Goal, State};
use super::kept_layers;
use super::session::Session;
use crate::image::StoredImage;
use crate::protocol::{HeldLayers, ImageToPull, PullTask};

/// Does nothing unless the task has the node keep the layers. A failure costs only the copy.
pub async fn make(
    runtime: &Runtime,
    task: &PullTask,
    session: &Session<'_>,
    wanted: &ImageToPull,
    image: &StoredImage,
) -> Option<()> {
    let peers = session.peers.filter(|peers| peers.channel.terms.shares && kept_layers::is_to_keep(task, image))?;
    let containerd = &peers.store.containerd;
    containerd.holding(&image.id).await.ok().filter(|holding| holding.held != Some(HeldLayers::All))?;
    let layers = containerd.layers_of(&image.id).await.ok()?;
    let lease = containerd.leases.open(format!("{}-{}-keep", task.lease_prefix, wanted.index), true).await.ok()?;
    let source = wanted.image.name().source();
    let fetcher = Fetcher::start(peers, &lease.id, wanted.index, source, layers, Goal::Blobs).await.ok()?;

    let is_over = |state: &State, now| {
        let (arrived, total) = fetcher.progress_in(state);
        let has_no_source = state.scheduler.steps(wanted.index, now).any(|(_, step)| step == Step::Download);
        fetcher.is_fetched(state)
            || has_no_source && !state.scheduler.is_arriving(wanted.index, now)
            || total - arrived >= kept_layers::room(runtime, task.max_disk_percent)
    };
    tokio::select! {
        biased;
        () = peers.channel.shared.until_true(is_over) => {}
        never = fetcher.run() => match never {},
    }
    kept_layers::keep(runtime, task, &wanted.image).await;
    session.keep(Some(fetcher), lease).await;
    Some(())
}
