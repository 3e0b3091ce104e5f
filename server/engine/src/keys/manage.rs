//! Checking, making and revoking keys.

use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use millrace_store::Store;

use super::keyring::Keyring;
use super::secret::{self, Hash};
use super::{AdminKey, Caller, Key, Role};
use crate::error::{Code, Error, Result};
use crate::feed::Feed;

const MAX_TEXT_BYTES: usize = 128;
const MAX_PATTERNS: usize = 256;

static ADMIN: LazyLock<Arc<Caller>> = LazyLock::new(|| Caller::unlimited("admin"));
static ANONYMOUS: LazyLock<Arc<Caller>> = LazyLock::new(|| Caller::unlimited("anonymous"));

pub struct Keys {
    store: Store,
    feed: Arc<Feed>,
    ring: Arc<Keyring>,
}

impl Keys {
    /// Empty until the feed's first sync.
    pub fn new(store: Store, feed: Arc<Feed>) -> Self {
        let ring = Arc::new(Keyring::default());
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
            return Ok(ADMIN.clone());
        }
        if let Some(id) = secret::id_of(key)
            && let Some(known) = self.find_key(id).await
            && hash.equals(&known.hash)
        {
            return Ok(known.caller.clone());
        }
        Err(Code::Unauthenticated.error("the key is wrong, or was revoked"))
    }

    /// Asks the store before giving up, since another replica may have made the key a moment ago.
    async fn find_key(&self, id: &str) -> Option<Arc<Key>> {
        if let Some(key) = self.ring.get(id) {
            return Some(key);
        }
        self.feed.catch_up().await;
        self.ring.get(id)
    }

    /// Also gives the key's text, which is kept nowhere.
    pub async fn create(&self, by: &Caller, name: String, role: Role, models: Vec<String>) -> Result<(Key, String)> {
        // Otherwise anybody could plant a key that works once authentication is on.
        if by.id == ANONYMOUS.id {
            return Err(Code::Forbidden.error("this server checks no keys; start it with --admin-key"));
        }
        check(&name, &models)?;
        if !by.covers(&models) {
            return Err(
                Code::Forbidden.error(format!("this key can make keys only within its models, {:?}", by.models))
            );
        }
        let (id, text) = secret::generate()?;
        let caller = Arc::new(Caller { id: id.into(), role, models });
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
            None => by.may_use_every_model() && id.bytes().all(|byte| byte.is_ascii_hexdigit()),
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

fn check(name: &str, models: &[String]) -> Result<()> {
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
