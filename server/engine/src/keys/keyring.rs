//! This server's copy of the store's keys, so that checking one needs no database.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use millrace_store::{Changes, KeyRecord};
use parking_lot::RwLock;

use super::secret::Hash;
use super::{Caller, Quota, Role};
use crate::feed::Subscriber;
use crate::metrics::KeyMetrics;

/// The id and the name of the key from the command line.
const ADMIN: &str = "admin";

pub struct Key {
    pub name: String,
    pub caller: Arc<Caller>,
    pub created_at: SystemTime,
    pub(super) hash: Hash,
}

impl Key {
    /// None for a record that this release cannot read, which then opens nothing.
    fn from_record(record: KeyRecord, metrics: Arc<KeyMetrics>) -> Option<Self> {
        let role = Role::ALL.into_iter().find(|role| role.name() == record.role)?;
        let time = |millis: i64| UNIX_EPOCH + Duration::from_millis(millis.max(0) as u64);
        let (created_at, expires_at) = (time(record.created_at), record.expires_at.map(time));
        let models = serde_json::from_str(&record.models).ok()?;
        let quota = Quota::new(serde_json::from_str(&record.limits).ok()?, metrics);
        let caller = Caller { id: record.id.into(), role, models, expires_at, quota };
        Some(Self { name: record.name, caller: Arc::new(caller), created_at, hash: Hash(record.hash) })
    }

    pub(super) fn to_record(&self) -> KeyRecord {
        let millis = |time: SystemTime| time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64);
        KeyRecord {
            id: self.caller.id.to_string(),
            name: self.name.clone(),
            role: self.caller.role.name().into(),
            models: serde_json::json!(self.caller.models).to_string(),
            hash: self.hash.0.clone(),
            created_at: millis(self.created_at),
            expires_at: self.caller.expires_at.map(millis),
            limits: serde_json::json!(self.caller.quota.limits).to_string(),
        }
    }
}

pub struct Keyring {
    pub(super) admin: Arc<Caller>,
    by_id: RwLock<HashMap<Arc<str>, Arc<Key>>>,
    has_had_keys: AtomicBool,
}

impl Keyring {
    pub(super) fn new() -> Self {
        Self { admin: Caller::unlimited(ADMIN), by_id: RwLock::default(), has_had_keys: AtomicBool::new(false) }
    }

    /// A key that is unchanged keeps what it has used of its limits, and a name keeps its metrics.
    fn replace(&self, records: Vec<KeyRecord>) {
        self.has_had_keys.fetch_or(!records.is_empty(), Ordering::Relaxed);
        let mut metrics = self.metrics(&self.admin);
        let keys = records.into_iter().filter_map(|record| {
            let known = self.get(&record.id).filter(|known| known.to_record() == record);
            let metrics = metrics.entry(record.name.clone()).or_default().clone();
            known.or_else(|| Key::from_record(record, metrics).map(Arc::new))
        });
        let keys = keys.map(|key| (key.caller.id.clone(), key)).collect();
        *self.by_id.write() = keys;
    }

    /// By name, if none of that name's keys reaches a model which the caller cannot.
    pub(super) fn metrics(&self, by: &Caller) -> BTreeMap<String, Arc<KeyMetrics>> {
        let keys = self.by_id.read();
        let all = || keys.values().map(|key| (key.name.as_str(), &key.caller)).chain([(ADMIN, &self.admin)]);
        let mut metrics = BTreeMap::from_iter(all().map(|(name, key)| (name.to_owned(), key.quota.metrics.clone())));
        all().filter(|(_, key)| !by.covers(&key.models)).for_each(|(name, _)| _ = metrics.remove(name));
        metrics
    }

    /// Whether a key of that name reaches a model which the caller cannot.
    pub(super) fn hides_name(&self, name: &str, from: &Caller) -> bool {
        let is_beyond = |key: &Caller| !from.covers(&key.models);
        (name == ADMIN && is_beyond(&self.admin))
            || self.by_id.read().values().any(|key| key.name == name && is_beyond(&key.caller))
    }

    /// Since the server started. Revoking the last key must not let everybody in.
    pub fn has_had_keys(&self) -> bool {
        self.has_had_keys.load(Ordering::Relaxed)
    }

    pub(super) fn get(&self, id: &str) -> Option<Arc<Key>> {
        self.by_id.read().get(id).cloned()
    }

    pub(super) fn remove(&self, id: &str) {
        self.by_id.write().remove(id);
    }

    /// Those that reach no model which the caller cannot, oldest first.
    pub fn managed_by(&self, caller: &Caller) -> Vec<Arc<Key>> {
        let mut keys: Vec<_> = self.by_id.read().values().cloned().collect();
        keys.retain(|key| caller.covers(&key.caller.models));
        keys.sort_by_key(|key| (key.created_at, key.caller.id.clone()));
        keys
    }
}

impl Subscriber for Keyring {
    fn apply(&self, changes: &mut Changes) -> bool {
        if let Some(keys) = changes.keys.take() {
            self.replace(keys);
        }
        false
    }
}
