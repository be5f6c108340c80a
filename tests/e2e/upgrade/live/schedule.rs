//! Eraser's schedule across an upgrade.

use crate::eraser::{runs, scheduled_run};
use crate::support::*;

/// Eraser's configuration, after its first scheduled run.
pub struct Schedule {
    state: Value,
}

impl Schedule {
    pub fn start() -> Self {
        let config = json!({
            "manager": {"scheduling": {"repeatInterval": "24h"}, "imageJob": {"cleanup": {"delayOnSuccess": "1h"}}},
            "components": {"collector": {"enabled": true}, "scanner": {"enabled": false}},
        });
        let values = json!({"maxNodes": 100, "runtimeConfig": config});
        let arguments = ["upgrade", "stowage", &env("CLUSTER_CHART"), "-n", NAMESPACE, "--reuse-values", "-f", "-"];
        attempt("helm", &arguments, &values.to_string()).unwrap();
        until_manager_settles();
        ends(&scheduled_run(1), "Completed");
        eventually("the slot to be recorded", || !Self::state()["lastSlot"].text().is_empty());
        Self { state: Self::state() }
    }

    fn state() -> Value {
        let states = list("v1", "ConfigMap", NAMESPACE, "labelSelector=stowage.dev/role");
        states.first().map(|state| state["data"].clone()).unwrap_or_default()
    }

    pub fn keeps_its_slot(self) {
        assert_eq!(Self::state()["lastSlot"], self.state["lastSlot"]);
        assert_eq!(runs("imagecollector").len(), 1);
    }
}
