//! Checking, making and revoking keys.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use millrace_store::Store;

use super::keyring::Keyring;
use super::secret::{self, Hash};
use super::{AdminKey, Caller, Key, KeyLimits, Quota, Role};
use crate::error::{Code, Error, Result};
use crate::feed::Feed;
use crate::metrics::KeyMetrics;

const MAX_TEXT_BYTES: usize = 128;
const MAX_PATTERNS: usize = 256;

static ANONYMOUS: LazyLock<Arc<Caller>> = LazyLock::new(|| Caller::unlimited("anonymous"));

pub struct NewKey {
    pub name: String,
    pub role: Role,
    pub models: Vec<String>,
    pub expires_at: Option<SystemTime>,
    pub limits: KeyLimits,
}

pub struct Keys {
    store: Store,
    feed: Arc<Feed>,
    ring: Arc<Keyring>,
}

impl Keys {
    /// Empty until the feed's first sync.
    pub fn new(store: Store, feed: Arc<Feed>) -> Self {
        let ring = Arc::new(Keyring::new());
        feed.subscribe(Arc::downgrade(&ring) as _);
        Self { store, feed, ring }
    }

    /// Since the server started.
    pub fn has_had_keys(&self) -> bool {
        self.ring.has_had_keys()
    }

    /// The keys that the caller manages, oldest first, after hearing from the store.
    pub async fn list(&self, by: &Caller) -> Vec<Arc<Key>> {
        self.feed.catch_up().await;
        self.ring.managed_by(by)
    }

    /// By name, of the keys that reach no model which the caller cannot.
    pub fn metrics(&self, by: &Caller) -> BTreeMap<String, Arc<KeyMetrics>> {
        if by.id == ANONYMOUS.id { BTreeMap::new() } else { self.ring.metrics(by) }
    }

    /// With no admin key and no stored keys, everybody is one caller who may do anything.
    pub async fn authenticate(&self, admin: Option<&AdminKey>, authorization: Option<&str>) -> Result<Arc<Caller>> {
        if admin.is_none() && !self.ring.has_had_keys() {
            return Ok(ANONYMOUS.clone());
        }
        let Some((_, key)) = authorization
            .and_then(|text| text.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        else {
            return Err(Code::Unauthenticated.error("this server needs a key; send Authorization: Bearer KEY"));
        };
        let key = key.trim();
        let hash = Hash::of(key);
        if admin.is_some_and(|AdminKey(admin)| hash.equals(admin)) {
            return Ok(self.ring.admin.clone());
        }
        if let Some(id) = secret::id_of(key)
            && let Some(known) = self.find_key(id).await
            && hash.equals(&known.hash)
        {
            if let Some(time) = known.caller.expires_at.filter(|&time| time <= SystemTime::now()) {
                let time = humantime::format_rfc3339_seconds(time);
                return Err(Code::Unauthenticated.error(format!("the key expired at {time}; ask for a new one")));
            }
            return Ok(known.caller.clone());
        }
        Err(Code::Unauthenticated
            .error("the key is wrong, or was revoked; send the admin key, or all of one that starts with mrk_"))
    }

    /// Asks the store before giving up, since another replica may have made the key a moment ago.
    async fn find_key(&self, id: &str) -> Option<Arc<Key>> {
        if let Some(key) = self.ring.get(id) {
            return Some(key);
        }
        if secret::is_id(id) {
            self.feed.catch_up().await;
        }
        self.ring.get(id)
    }

    /// Also gives the key's text, which is kept nowhere.
    pub async fn create(&self, by: &Caller, new: NewKey) -> Result<(Key, String)> {
        // Otherwise anybody could plant a key that works once authentication is on.
        if by.id == ANONYMOUS.id {
            return Err(Code::Forbidden.error("this server checks no keys; start it with --admin-key"));
        }
        check(&new)?;
        check_within_rights(&new, by)?;
        if self.ring.hides_name(&new.name, by) {
            let why = "name: keys of one name share their metrics, and one with other models has this; choose another";
            return Err(Code::Forbidden.error(why));
        }
        let NewKey { name, role, models, expires_at, limits } = new;
        let (id, text) = secret::generate()?;
        let caller =
            Arc::new(Caller { id: id.into(), role, models, expires_at, quota: Quota::new(limits, Arc::default()) });
        let key = Key { name, caller, created_at: SystemTime::now(), hash: Hash::of(&text) };
        self.store.add_key(&key.to_record()).await?;
        tracing::info!(key = &*key.caller.id, name = key.name, role = role.name(), "made a key");
        self.feed.read_back().await;
        Ok((key, text))
    }

    pub async fn revoke(&self, by: &Caller, id: &str) -> Result<()> {
        let is_managed = match self.find_key(id).await {
            Some(key) => by.covers(&key.caller.models),
            // The store has the last word, so that a key which this server has not heard of can still be revoked.
            None => by.may_use_every_model() && secret::is_id(id),
        };
        if !is_managed || !self.store.delete_key(id).await? {
            return Err(Code::NotFound.error("there is no key with that id; GET /v1/keys lists those that there are"));
        }
        tracing::info!(key = id, "revoked a key");
        self.feed.read_back().await;
        // In case the store failed just after it took the change.
        self.ring.remove(id);
        Ok(())
    }
}

/// No key that it makes can do more than it can.
fn check_within_rights(new: &NewKey, by: &Caller) -> Result<()> {
    let refuse = |bound: String| Err(Code::Forbidden.error(format!("this key can make keys only {bound}")));
    if !by.covers(&new.models) {
        return refuse(format!("within its models, {:?}", by.models));
    }
    if let Some(own) = by.expires_at.filter(|&own| new.expires_at.is_none_or(|time| time > own)) {
        return refuse(format!("whose expires_at is no later than its own, {}", humantime::format_rfc3339_millis(own)));
    }
    for ((name, own), (_, limit)) in by.quota.limits.by_name().into_iter().zip(new.limits.by_name()) {
        if let Some(own) = own.filter(|&own| limit.is_none_or(|limit| limit > own)) {
            return refuse(format!("whose {name} is at most its own, {own}"));
        }
    }
    Ok(())
}

fn check(NewKey { name, models, expires_at, .. }: &NewKey) -> Result<()> {
    if expires_at.is_some_and(|time| time <= SystemTime::now()) {
        let now = humantime::format_rfc3339_seconds(SystemTime::now());
        return Err(Error::invalid(format!("expires_at: it must be after this server's time, which is {now}")));
    }
    if name.is_empty() || name.len() > MAX_TEXT_BYTES || name.contains(char::is_control) {
        return Err(Error::invalid(format!("name: use 1 to {MAX_TEXT_BYTES} bytes, and no control characters")));
    }
    if models.len() > MAX_PATTERNS {
        return Err(Error::invalid(format!("models: a key may have at most {MAX_PATTERNS} patterns")));
    }
    let is_pattern = |pattern: &str| {
        (1..=MAX_TEXT_BYTES).contains(&pattern.len())
            && pattern.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-*".contains(&byte))
    };
    match models.iter().find(|pattern| !is_pattern(pattern)) {
        Some(pattern) => Err(Error::invalid(format!(
            "models: {pattern:?} is not a pattern: use 1 to {MAX_TEXT_BYTES} of A-Z a-z 0-9 _ . -, and * for any text"
        ))),
        None => Ok(()),
    }
}
