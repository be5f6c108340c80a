//! The scheduler's rules that depend on time.

use std::time::Duration;

use crate::protocol::{Feed, Layer, Parent, Peer};
use crate::worker::fetch::scheduler::{Observation, Puller, Scheduler, Step, Time};

const LAYER: &str = "sha256:a";
const MIB: u64 = 1 << 20;

fn second(number: u64) -> Time {
    Duration::from_secs(number)
}

fn peer() -> Peer {
    Peer::from(([10, 0, 0, 1], 1))
}

/// A scheduler that has been told to take its layer from a peer which has this many MiB of it.
fn fed(parents_mebibytes: u64) -> Scheduler {
    let mut scheduler = Scheduler::new(Puller::Runtime { can_split: true });
    let layer = Layer { digest: LAYER.to_owned(), size: 1000 * MIB, ..Layer::default() };
    scheduler.set_layers(0, [layer].iter(), second(0));
    let bytes = parents_mebibytes * MIB;
    let parent = Parent { peer: peer(), bytes, is_holder: false, is_advancing: true, origin_rate: 10 * MIB };
    scheduler.answered(&[(LAYER.to_owned(), Feed::Peer(parent))].into(), second(0));
    scheduler.set_claimed(LAYER, true);
    scheduler.requesting(LAYER, peer(), 0, second(0));
    scheduler
}

#[test]
fn a_peer_is_dropped_if_it_has_more_and_sends_under_half_of_the_registrys_rate_for_ten_seconds() {
    for (parents_mebibytes, received, seconds, is_dropped) in
        [(500, 49, 10, true), (500, 51, 10, false), (500, 1, 9, false), (5, 5, 10, false)]
    {
        let mut scheduler = fed(parents_mebibytes);
        scheduler.written(LAYER, received * MIB, second(seconds));
        assert_eq!(scheduler.drop_slow_peers(second(seconds)), is_dropped, "{received} MiB in {seconds} s");
        let expected = if is_dropped { Step::Claim } else { Step::Receive(peer()) };
        assert_eq!(scheduler.step(0, LAYER, second(seconds)), expected);
    }
}

#[test]
fn peers_that_give_a_layer_up_are_not_blamed_for_it() {
    let (mut scheduler, other) = (fed(500), Peer::from(([10, 0, 0, 2], 1)));
    scheduler.request_failed(LAYER, other, "the body ended early");
    scheduler.request_failed(LAYER, peer(), "the body ended early");
    scheduler.withdrawn(LAYER, peer(), second(9));
    assert_eq!((scheduler.problem(), scheduler.avoids(peer())), (None, false));
    scheduler.withdrawn(LAYER, peer(), second(10));
    assert!(scheduler.avoids(peer()));

    let mut scheduler = fed(500);
    (0..2).for_each(|_| scheduler.request_failed(LAYER, peer(), "no route"));
    assert!(scheduler.avoids(peer()));
}

#[test]
fn a_claim_that_stands_still_for_five_seconds_is_released_only_if_a_pod_waits_for_it() {
    for (is_awaited, seconds, expected) in
        [(true, 4, Step::Receive(peer())), (true, 6, Step::Wait), (false, 6, Step::Receive(peer()))]
    {
        let mut scheduler = fed(0);
        scheduler.observed(LAYER, Observation { is_awaited, ..Observation::default() }, second(1));
        assert_eq!(scheduler.step(0, LAYER, second(seconds)), expected);
    }
}

#[test]
fn a_layer_is_not_downloaded_for_ten_seconds_while_another_form_of_it_is_at_hand() {
    let mut scheduler = Scheduler::new(Puller::Runtime { can_split: true });
    for (image, digest) in [LAYER, "sha256:b"].into_iter().enumerate() {
        let layer = Layer { digest: digest.to_owned(), size: MIB, chain_id: "base".to_owned(), ..Layer::default() };
        scheduler.set_layers(image, [layer].iter(), second(0));
    }
    scheduler.answered(&[(LAYER.to_owned(), Feed::Origin)].into(), second(0));
    assert_eq!(scheduler.step(0, LAYER, second(1)), Step::Download);
    scheduler.found("sha256:b", second(1));
    assert_eq!([9, 10].map(|time| scheduler.step(0, LAYER, second(time))), [Step::Claim, Step::Download]);
}

#[test]
fn a_worker_downloads_for_itself_after_a_minute_with_no_manager_and_no_bytes() {
    for (last_bytes, expected) in [(0, Step::Download), (30, Step::Receive(peer()))] {
        let mut scheduler = fed(500);
        scheduler.unanswered("no route".to_owned(), second(0));
        scheduler.written(LAYER, MIB, second(last_bytes));
        assert_eq!(scheduler.step(0, LAYER, second(61)), expected);
    }
}
