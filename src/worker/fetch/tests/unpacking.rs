//! Which layers are unpacked side by side, by whom, and how many at once.

use std::collections::BTreeSet;

use proptest::prelude::*;

use super::memory::{Memory, Registry, Space};
use crate::protocol::Reason;
use crate::testing::seeded;
use crate::worker::unpack::{Stack, Unpacker};

const LAYERS: usize = 6;

fn run<T>(test: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build().unwrap().block_on(test)
}

fn node(can_rebase: bool) -> Memory {
    let store = Memory::default();
    (store.disk().can_rebase, store.disk().unpack_time) = (can_rebase, std::time::Duration::from_secs(1));
    store
}

/// Returns how many layers were written at once at the most, whether any was written alone, and how many pulls there were.
fn pull(store: &Memory, parallelism: usize, room: Space, min_bytes: u64) -> (usize, bool, u32) {
    run(async {
        let (registry, unpacker) = (Registry::new(LAYERS, 100), Unpacker::new(store.clone(), parallelism).await);
        let layers = async { registry.layers.clone() };
        unpacker.beside_pull("", &room, layers, min_bytes, async || store.pull(&registry).await).await.unwrap();
        let disk = store.disk();
        assert!(disk.is_named && disk.snapshots.len() == LAYERS && disk.unfinished == 0 && registry.copies() == 1.0);
        (disk.most_unfinished_writes, disk.applied_alone > 0, disk.pulls)
    })
}

#[test]
fn an_origin_takes_over_from_the_runtime_only_where_that_gains_and_is_safe() {
    for (can_rebase, parallelism, room, min_bytes, expected) in [
        (true, 4, Space::Ample, 1, (4, true, 2)),
        (true, 2, Space::Ample, 500, (2, true, 2)),
        (true, 4, Space::Ample, 501, (1, false, 1)),
        (true, 1, Space::Ample, 1, (1, false, 1)),
        (true, 4, Space::Little, 1, (1, false, 1)),
        (false, 4, Space::Ample, 1, (1, false, 1)),
    ] {
        let case = format!("{can_rebase} {parallelism} {room:?} {min_bytes}");
        assert_eq!(pull(&node(can_rebase), parallelism, room, min_bytes), expected, "{case}");
    }
}

#[test]
fn the_largest_layer_has_a_turn_as_soon_as_it_lands() {
    for largest in [0, LAYERS - 1] {
        let (store, mut registry) = (node(true), Registry::new(LAYERS, 100));
        store.disk().blobs = registry.blobs();
        registry.layers[largest].size += 1;
        let writes_after = async |millis| {
            tokio::time::sleep(std::time::Duration::from_millis(millis)).await;
            store.disk().most_unfinished_writes
        };
        let landed = async |position| _ = writes_after(if position == largest { 500 } else { 0 }).await;
        let (_, before, after) = run(async {
            let (stack, unpacker) = (
                Stack { lease: "", layers: &registry.layers, room: &Space::Ample },
                Unpacker::new(store.clone(), 2).await,
            );
            tokio::join!(unpacker.unpack(&stack, 0, &landed), writes_after(400), writes_after(600))
        });
        assert_eq!((before, after), (1, 2), "{largest}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    /// The store panics if a snapshot is committed before its parent.
    #[test]
    fn however_layers_land_each_gets_one_snapshot_and_none_is_left_half_done(
        delays in prop::collection::vec(0..4u64, LAYERS),
        implying in prop::collection::btree_set(0..LAYERS, 0..3),
        forged in prop::option::weighted(0.2, 0..LAYERS),
        parallelism in 1..5usize,
        room in prop::sample::select(vec![Space::Ample, Space::Ample, Space::Little, Space::None]),
    ) {
        let (store, mut registry) = (node(true), Registry::new(LAYERS, 100));
        store.disk().blobs = registry.blobs();
        store.disk().imply_folders = implying.iter().map(|position| registry.layers[*position].digest.clone()).collect();
        forged.into_iter().for_each(|position| registry.layers[position].diff_id.push('!'));
        let outcome = run(async {
            let landed = async |position: usize| tokio::time::sleep(std::time::Duration::from_secs(delays[position])).await;
            let stack = Stack { lease: "", layers: &registry.layers, room: &room };
            Unpacker::new(store.clone(), parallelism).await.unpack(&stack, 0, &landed).await
        });
        let sound = if room == Space::None { 0 } else { forged.unwrap_or(LAYERS) };
        let expected: BTreeSet<_> = registry.layers[..sound].iter().map(|layer| layer.chain_id.clone()).collect();
        let disk = store.disk();
        prop_assert_eq!((&disk.snapshots, disk.unfinished), (&expected, 0));
        prop_assert_eq!(outcome.err().map(|fault| fault.reason), (room == Space::None).then_some(Reason::DiskFull));
        let limit = if room == Space::Ample { parallelism } else { 1 };
        prop_assert!(disk.most_unfinished_writes <= limit);
    }
}
