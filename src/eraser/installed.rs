//! The configuration and exclusion lists that the cluster holds, and which configuration is in force.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::RwLock;

use super::ConfigMap;
use super::config::{Config, FILE};
use super::exclusions::ExclusionList;
use crate::api::text;
use crate::cluster::{Cache, Cacheable, Cached};
use crate::protect::Protection;
use crate::settings::Settings;

/// The `stowage.dev/role` of the ConfigMap that keeps the last good configuration and the schedule's last slot.
pub const STATE_ROLE: &str = "eraser-state";

pub fn state_name(source: &ConfigMap) -> String {
    text::child_name(&["stowage-state"], &[&source.metadata.uid])
}

/// The Eraser configuration that is in effect: the user's, or the last good one if that is broken.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ActiveConfig {
    /// The user's ConfigMap.
    pub source: Option<Arc<ConfigMap>>,
    /// What is wrong with it.
    pub problem: Option<String>,
    /// The last good text, and what it says. With none, `config` is the defaults.
    pub text: Option<String>,
    pub config: Config,
}

impl ActiveConfig {
    /// Falls back on what this process last accepted, and after a restart on what `state` remembers.
    pub fn next(&self, source: Option<Arc<ConfigMap>>, state: Option<&ConfigMap>) -> Self {
        let Some(map) = &source else { return Self::default() };
        let file = map.files().find(|(name, _)| *name == FILE).map(|(_, text)| text);
        let load = |text: String| Config::parse(&text).map(|config| (Some(text), config));
        let loaded = file.unwrap_or_else(|| Err(format!("it has no key {FILE}"))).and_then(load);
        let problem = loaded.as_ref().err().cloned();
        let is_same = self.source.as_ref().is_some_and(|old| old.metadata.uid == map.metadata.uid);
        let last_good = || self.text.as_ref().filter(|_| is_same).or(state.and_then(|state| state.data.get(FILE)));
        let (text, config) = loaded.ok().or_else(|| load(last_good()?.clone()).ok()).unwrap_or_default();
        Self { source, problem, text, config }
    }

    /// The defaults are no stand-in for a file that may hold a node filter.
    pub fn why_unusable(&self) -> Option<String> {
        let (source, problem) = (self.source.as_ref()?, self.problem.as_ref().filter(|_| self.text.is_none())?);
        Some(format!("the configuration {} is invalid: {problem}", source.metadata.key()))
    }
}

/// The caches of Eraser's ConfigMaps, and the settings that follow from them.
pub struct Eraser {
    /// It holds the one ConfigMap of the configured name, or nothing.
    pub configs: Cache<ConfigMap>,
    pub states: Cache<ConfigMap>,
    /// By namespace.
    pub exclusions: BTreeMap<String, Cache<ExclusionList>>,
    /// The settings of the command line.
    base: Settings,
    active_config: RwLock<Arc<ActiveConfig>>,
    settings: RwLock<Arc<Settings>>,
}

/// Those caches at one moment.
#[derive(Debug, Default)]
pub struct EraserState {
    pub active_config: Arc<ActiveConfig>,
    pub configs: Cached<ConfigMap>,
    pub states: Cached<ConfigMap>,
    pub exclusions: Vec<Cached<ExclusionList>>,
}

impl Eraser {
    /// Exclusion lists are read in Stowage's namespace and in `other_namespaces`.
    pub fn new(base: Settings, other_namespaces: &[String]) -> Arc<Self> {
        let namespaces = other_namespaces.iter().filter(|name| !name.is_empty()).chain([&base.namespace]);
        let cache = |name: &String| (name.clone(), Cache::new(format!("the exclusion lists in namespace {name}")));
        let eraser = Arc::new(Self {
            configs: Cache::new("Eraser's configuration"),
            states: Cache::new("the state of Eraser's configuration"),
            exclusions: namespaces.map(cache).collect(),
            active_config: RwLock::default(),
            settings: RwLock::new(Arc::new(base.clone())),
            base,
        });
        eraser.reload_on_change(&eraser.configs);
        eraser.reload_on_change(&eraser.states);
        for lists in eraser.exclusions.values() {
            eraser.reload_on_change(lists);
        }
        eraser
    }

    fn reload_on_change<T: Cacheable>(self: &Arc<Self>, cache: &Cache<T>) {
        let eraser = Arc::downgrade(self);
        cache.on_change(move |_| {
            if let Some(eraser) = eraser.upgrade() {
                eraser.reload();
            }
        });
    }

    pub fn active_config(&self) -> Arc<ActiveConfig> {
        self.active_config.read().clone()
    }

    /// The settings of the command line, with the active configuration laid over them.
    pub fn settings(&self) -> Arc<Settings> {
        self.settings.read().clone()
    }

    pub fn state(&self) -> EraserState {
        EraserState {
            active_config: self.active_config(),
            configs: self.configs.snapshot(),
            states: self.states.snapshot(),
            exclusions: self.exclusions.values().map(Cache::snapshot).collect(),
        }
    }

    fn reload(&self) {
        let state = self.state();
        let source = state.configs.values().next().cloned();
        let stored = source.as_ref().and_then(|source| state.stored_state_of(source));
        let active = state.active_config.next(source, stored);
        *self.settings.write() = Arc::new(self.settings_with(&active));
        *self.active_config.write() = Arc::new(active);
    }

    fn settings_with(&self, active: &ActiveConfig) -> Settings {
        let Some(source) = &active.source else { return self.base.clone() };
        // A custom scanner reads the file itself, and must not be shown a broken one.
        let shown = if active.problem.is_some() { state_name(source) } else { source.metadata.name.clone() };
        let own = self.exclusions.get(&self.base.namespace).map(Cache::all).unwrap_or_default();
        let lists = own.values().filter(|list| list.is_labelled_as_in_eraser());
        active.config.apply(&self.base, &shown, &lists.map(|list| list.metadata.name.clone()).collect::<Vec<_>>())
    }
}

impl EraserState {
    /// The ConfigMap in which Stowage keeps the last good text of `source`, and the schedule's last slot.
    pub fn stored_state_of(&self, source: &ConfigMap) -> Option<&ConfigMap> {
        self.states.get(&format!("{}/{}", source.metadata.namespace, state_name(source))).map(Arc::as_ref)
    }

    /// What the exclusion lists protect.
    pub fn protection(&self) -> Protection {
        let rules = || {
            self.configs.synced()?;
            self.active_config.why_unusable().map_or(Ok(()), Err)?;
            let lists: Vec<_> = self.exclusions.iter().map(Cached::synced).collect::<Result<_, _>>()?;
            lists.iter().flat_map(|lists| lists.values()).map(|list| list.rule.clone()).collect::<Result<_, String>>()
        };
        Protection::from(rules())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::from_json;

    const GOOD: &str = "apiVersion: eraser.sh/v1alpha3\nmanager: {priorityClassName: low}";

    fn map(uid: &str, text: &str) -> Option<Arc<ConfigMap>> {
        Some(from_json(json!({"metadata": {"name": "config", "namespace": "ns", "uid": uid}, "data": {FILE: text}})))
    }

    #[test]
    fn the_last_good_configuration_stays_even_across_a_restart() {
        let good = ActiveConfig::default().next(map("1", GOOD), None);
        let restarted = ActiveConfig::default().next(map("1", "["), map("state", GOOD).as_deref());
        for broken in [good.next(map("1", "["), None), restarted] {
            assert_eq!((&broken.config, broken.why_unusable()), (&good.config, None));
            assert!(broken.problem.unwrap().starts_with("not YAML"));
        }
        assert_eq!(good.config.priority_class.as_deref(), Some("low"));
        assert_eq!(good.next(None, None), ActiveConfig::default());
    }

    #[test]
    fn a_configuration_that_was_never_good_stops_removal() {
        let of_another = ActiveConfig::default().next(map("1", GOOD), None);
        let cause = of_another.next(map("2", "kind: EraserConfig"), None).why_unusable().unwrap();
        assert!(cause.starts_with("the configuration ns/config is invalid: apiVersion"), "{cause}");
        let keyless = ActiveConfig::default().next(Some(Arc::default()), None);
        assert_eq!(keyless.problem.unwrap(), "it has no key controller_manager_config.yaml");
    }

    #[test]
    fn a_namespace_that_cannot_be_listed_stops_removal() {
        let settings = Settings { namespace: "own".into(), ..Settings::default() };
        let eraser = Eraser::new(settings, &["other".into(), "own".into()]);
        eraser.configs.set_empty();
        eraser.exclusions.values().for_each(Cache::set_empty);
        assert_eq!((eraser.exclusions.len(), eraser.state().protection()), (2, Protection::Known(vec![])));
        eraser.exclusions["other"].set_stale("forbidden");
        let cause = "cannot read the exclusion lists in namespace other: forbidden";
        assert_eq!(eraser.state().protection(), Protection::Unknown(cause.into()));
    }
}
