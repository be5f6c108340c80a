//! What keeps Stowage from hurting a node: the disk guard, the slots, and the order of pulls and removals.

mod alone {
    mod disk;
    mod order;
    mod slots;
}
