//! Live servers and sidecars, and the lease of each cluster's leader. These need Postgres, whose clock they go by.

use std::time::Duration;

use sqlx::FromRow;

use crate::{Result, Store};

/// Joins pieces of SQL with the present time.
macro_rules! with_now {
    ($first:literal $(, $rest:literal)+) => {
        concat!($first $(, " CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000 AS BIGINT) ", $rest)+)
    };
}

#[derive(Clone, Debug, PartialEq, Eq, FromRow)]
pub struct NodeRecord {
    pub id: String,
    /// JSON.
    pub devices: String,
    /// The address of its sidecar, if that is live.
    pub sidecar: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, FromRow)]
pub struct SidecarRecord {
    pub address: String,
    pub incarnation: i64,
    pub node: Option<String>,
    pub reach: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, FromRow)]
pub struct LeaseRecord {
    pub address: String,
    pub incarnation: i64,
    pub term: i64,
    /// Below zero once it has expired.
    pub millis_left: i64,
}

impl Store {
    /// Whether other nodes can use this store, as they cannot one on SQLite.
    pub fn is_shared(&self) -> bool {
        self.single_writer.is_none()
    }

    pub async fn renew_node(&self, id: &str, devices: &str, life: Duration) -> Result<()> {
        let renew = sqlx::query(with_now!(
            "INSERT INTO nodes (id, devices, expires_at) VALUES ($1, $2, $3 +",
            ") ON CONFLICT (id) DO UPDATE SET devices = $2, expires_at = excluded.expires_at"
        ));
        let renew = renew.bind(id).bind(devices).bind(life.as_millis() as i64);
        self.write(async { Ok(renew.execute(&self.pool).await.map(drop)?) }).await
    }

    /// Also clears away the servers and sidecars that ended with no warning.
    pub async fn remove_node(&self, id: &str) -> Result<()> {
        self.write(async {
            let nodes = sqlx::query(with_now!("DELETE FROM nodes WHERE id = $1 OR expires_at <", ""));
            nodes.bind(id).execute(&self.pool).await?;
            sqlx::query(with_now!("DELETE FROM sidecars WHERE expires_at <", "")).execute(&self.pool).await?;
            Ok(())
        })
        .await
    }

    /// By id. If a cluster is named, only its sidecars count.
    pub async fn nodes(&self, cluster: Option<&str>) -> Result<Vec<NodeRecord>> {
        let select = sqlx::query_as(with_now!(
            "SELECT id, devices,
                    (SELECT MAX(address) FROM sidecars s WHERE node = n.id AND $1 IN ('', cluster) AND s.expires_at >",
            ") AS sidecar FROM nodes n WHERE n.expires_at >",
            "ORDER BY id"
        ));
        self.read(async { Ok(select.bind(cluster.unwrap_or_default()).fetch_all(&self.pool).await?) }).await
    }

    pub async fn renew_sidecar(&self, cluster: &str, sidecar: &SidecarRecord, life: Duration) -> Result<()> {
        let renew = sqlx::query(with_now!(
            "INSERT INTO sidecars (cluster, address, incarnation, node, reach, expires_at)
             VALUES ($1, $2, $3, $4, $5, $6 +",
            ") ON CONFLICT (cluster, address)
             DO UPDATE SET incarnation = $3, node = $4, reach = $5, expires_at = excluded.expires_at"
        ));
        let renew = renew.bind(cluster).bind(&sidecar.address).bind(sidecar.incarnation).bind(sidecar.node.clone());
        let renew = renew.bind(sidecar.reach).bind(life.as_millis() as i64);
        self.write(async { Ok(renew.execute(&self.pool).await.map(drop)?) }).await
    }

    /// Ends its lease too, if it has that.
    pub async fn remove_sidecar(&self, cluster: &str, incarnation: i64) -> Result<()> {
        self.write(async {
            for statement in [
                "DELETE FROM sidecars WHERE cluster = $1 AND incarnation = $2",
                "UPDATE leaders SET expires_at = 0 WHERE cluster = $1 AND incarnation = $2",
            ] {
                sqlx::query(statement).bind(cluster).bind(incarnation).execute(&self.pool).await?;
            }
            Ok(())
        })
        .await
    }

    /// The live ones, by address.
    pub async fn sidecars(&self, cluster: &str) -> Result<Vec<SidecarRecord>> {
        let select = sqlx::query_as(with_now!(
            "SELECT address, incarnation, node, reach FROM sidecars WHERE cluster = $1 AND expires_at >",
            "ORDER BY address"
        ));
        self.read(async { Ok(select.bind(cluster).fetch_all(&self.pool).await?) }).await
    }

    pub async fn leader(&self, cluster: &str) -> Result<Option<LeaseRecord>> {
        let select = sqlx::query_as(with_now!(
            "SELECT address, incarnation, term, expires_at -",
            "AS millis_left FROM leaders WHERE cluster = $1"
        ));
        self.read(async { Ok(select.bind(cluster).fetch_optional(&self.pool).await?) }).await
    }

    /// Takes or renews the lease, and gives its term. `None` if it is live under another address.
    pub async fn claim_leadership(
        &self,
        cluster: &str,
        sidecar: &SidecarRecord,
        life: Duration,
    ) -> Result<Option<i64>> {
        let claim = sqlx::query_scalar(with_now!(
            "INSERT INTO leaders (cluster, address, incarnation, term, expires_at) VALUES ($1, $2, $3, 1, $4 +",
            ") ON CONFLICT (cluster) DO UPDATE
             SET address = $2, incarnation = $3, expires_at = excluded.expires_at,
                 term = leaders.term + CASE WHEN leaders.incarnation = $3 THEN 0 ELSE 1 END
             WHERE leaders.address = $2 OR leaders.expires_at <",
            "RETURNING term"
        ));
        let claim = claim.bind(cluster).bind(&sidecar.address).bind(sidecar.incarnation).bind(life.as_millis() as i64);
        self.write(async { Ok(claim.fetch_optional(&self.pool).await?) }).await
    }
}
