//! This server's copy of the store's keys, so that checking one needs no database.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use millrace_store::{Changes, KeyRecord};
use parking_lot::RwLock;

use super::secret::Hash;
use super::{Caller, Role};
use crate::feed::Subscriber;

pub struct Key {
    pub name: String,
    pub caller: Arc<Caller>,
    pub created_at: SystemTime,
    pub(super) hash: Hash,
}

impl Key {
    /// None for a record that this release cannot read, which then opens nothing.
    fn from_record(record: KeyRecord) -> Option<Self> {
        let role = Role::ALL.into_iter().find(|role| role.name() == record.role)?;
        let caller = Caller { id: record.id.into(), role, models: serde_json::from_str(&record.models).ok()? };
        let created_at = UNIX_EPOCH + Duration::from_millis(record.created_at.try_into().ok()?);
        Some(Self { name: record.name, caller: Arc::new(caller), created_at, hash: Hash(record.hash) })
    }

    pub(super) fn to_record(&self) -> KeyRecord {
        KeyRecord {
            id: self.caller.id.to_string(),
            name: self.name.clone(),
            role: self.caller.role.name().into(),
            models: serde_json::json!(self.caller.models).to_string(),
            hash: self.hash.0.clone(),
            created_at: self.created_at.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64),
        }
    }
}

#[derive(Default)]
pub struct Keyring {
    by_id: RwLock<HashMap<Arc<str>, Arc<Key>>>,
    has_had_keys: AtomicBool,
}

impl Keyring {
    fn replace(&self, records: Vec<KeyRecord>) {
        self.has_had_keys.fetch_or(!records.is_empty(), Ordering::Relaxed);
        let keys = records.into_iter().filter_map(Key::from_record);
        *self.by_id.write() = keys.map(|key| (key.caller.id.clone(), Arc::new(key))).collect();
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
