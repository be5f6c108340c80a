//! Wires NodeImagePolicy.

use super::wiring::Wiring;
use crate::api::Kind;
use crate::cluster::Query;
use crate::controllers::policy::Policies;
use crate::protect;

pub fn wire(wiring: &mut Wiring) {
    let policies = wiring.policies.clone();
    wiring.require(&policies, Kind::POLICY, Query::default());
    wiring.controller(Policies::new(wiring.context.clone(), policies.clone(), wiring.jobs.clone()));
    wiring.protection.push(Box::new(move |node| policies.synced().map(|all| protect::policies(&all, node)).into()));
}
