//! How a model's requests are shared among its versions.

use std::collections::{BTreeMap, HashSet};

use crate::versions::{mark_model_changed, next_revision};
use crate::{Error, Result, Store};

/// By version. Empty means that the newest takes all.
pub type TrafficShares = BTreeMap<u64, u32>;

impl Store {
    /// Replaces a model's weights. False if there is no such model.
    pub async fn set_traffic(&self, model: &str, weights: &TrafficShares) -> Result<bool> {
        self.write(async {
            let mut transaction = self.pool.begin().await?;
            let revision = next_revision(&mut transaction).await?;
            let select = sqlx::query_scalar::<_, i64>("SELECT version FROM versions WHERE model = $1").bind(model);
            let stored: HashSet<u64> =
                select.fetch_all(&mut *transaction).await?.into_iter().map(|version| version as u64).collect();
            if stored.is_empty() {
                return Ok(false);
            }
            if let Some(&version) = weights.keys().find(|version| !stored.contains(version)) {
                return Err(Error::NoSuchVersion(version));
            }
            sqlx::query("DELETE FROM traffic WHERE model = $1").bind(model).execute(&mut *transaction).await?;
            for (&version, &weight) in weights {
                sqlx::query("INSERT INTO traffic (model, version, weight) VALUES ($1, $2, $3)")
                    .bind(model)
                    .bind(version as i64)
                    .bind(i64::from(weight))
                    .execute(&mut *transaction)
                    .await?;
            }
            mark_model_changed(&mut transaction, model, revision).await?;
            transaction.commit().await?;
            Ok(true)
        })
        .await
    }
}
