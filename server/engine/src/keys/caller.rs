//! A caller's identity and rights.

use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{KeyLimits, Quota};
use crate::error::{Code, Result};

/// `monitor` only reads metrics. `infer` reads metadata and runs. `deploy` also uploads, downloads, deletes and routes.
/// `admin` may do everything, which includes managing keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Monitor,
    Infer,
    Deploy,
    Admin,
}

impl Role {
    pub const ALL: [Self; 4] = [Self::Monitor, Self::Infer, Self::Deploy, Self::Admin];

    pub fn name(self) -> &'static str {
        match self {
            Self::Monitor => "monitor",
            Self::Infer => "infer",
            Self::Deploy => "deploy",
            Self::Admin => "admin",
        }
    }

    fn includes(self, other: Self) -> bool {
        self == other || matches!((self, other), (Self::Admin, _) | (Self::Deploy, Self::Infer))
    }
}

/// Every request to a route that needs a role has an `Arc<Caller>` in its extensions.
pub struct Caller {
    /// Equal for all requests with one key, and different for any other key.
    pub id: Arc<str>,
    pub role: Role,
    /// Patterns for model names, in which `*` stands for any text.
    pub models: Vec<String>,
    pub expires_at: Option<SystemTime>,
    pub quota: Arc<Quota>,
}

impl Caller {
    pub fn unlimited(id: &str) -> Arc<Self> {
        let quota = Quota::new(KeyLimits::default(), Arc::default());
        Arc::new(Self { id: id.into(), role: Role::Admin, models: vec!["*".into()], expires_at: None, quota })
    }

    pub fn may_use_every_model(&self) -> bool {
        self.models.iter().any(|pattern| pattern == "*")
    }

    pub fn may_use(&self, model: &str) -> bool {
        self.models.iter().any(|pattern| matches(pattern, model))
    }

    pub fn check_role(&self, role: Role) -> Result<()> {
        if !self.role.includes(role) {
            let (needed, held) = (role.name(), self.role.name());
            let advice = format!("an admin makes one with `millrace keys create NAME --role {needed}`");
            return Err(Code::Forbidden
                .error(format!("this needs a key with the role {needed}, and this one has {held}; {advice}")));
        }
        Ok(())
    }

    pub fn check_model(&self, model: &str) -> Result<()> {
        if !self.may_use(model) {
            return Err(Code::Forbidden.error(format!(
                "this key may not use model {model:?}, only {:?}; ask an admin for one that may",
                self.models
            )));
        }
        Ok(())
    }

    /// Whether the patterns reach no model that this caller cannot. Only a `*` matches a `*`, so that is enough.
    pub fn covers(&self, patterns: &[String]) -> bool {
        patterns.iter().all(|pattern| self.may_use(pattern))
    }
}

fn matches(pattern: &str, name: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inside = name.strip_prefix(start).and_then(|name| name.strip_suffix(end));
    inside.and_then(|inside| middle.split('*').try_fold(inside, |left, part| Some(left.split_once(part)?.1))).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text_and_nothing_else_does() {
        for (pattern, matching, other) in [
            ("a", &["a"][..], &["", "A", "ab", "ba", "*"][..]),
            ("a.b", &["a.b"], &["axb"]),
            ("a-*", &["a-", "a-b", "a-b*"], &["a", "ba-", "a*", "*"]),
            ("ab*ba", &["abba", "ab-ba"], &["aba", "abbax"]),
            ("*a*b**", &["ab", "xaxbx", "bab"], &["ba", "a*"]),
        ] {
            assert!(matching.iter().all(|name| matches(pattern, name)), "{pattern}");
            assert!(!other.iter().any(|name| matches(pattern, name)), "{pattern}");
        }
    }
}
