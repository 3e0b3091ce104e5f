//! `millrace sidecar`, and the flags that join a server to one.

use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use millrace_collectives::sidecar::{Config, Sidecar};
use millrace_collectives::{ClientTls, PATIENCE, Secret, Tls};
use millrace_engine::cluster::{SidecarContact, StoredDirectory};
use millrace_engine::host;
use millrace_store::Location;

use super::database_wait::DatabaseWait;
use super::logging::LogFormat;
use super::serve::Stops;
use crate::connections::{self, read_pem};

/// A server that was told to stop at the same time has so long to begin the requests that it has accepted.
const DRAIN_PATIENCE: Duration = Duration::from_secs(5);
const MIN_SECRET_LEN: usize = 16;

#[derive(Args)]
#[command(after_help = "Example, on each node:
  export MILLRACE_DATABASE_URL=postgres://millrace@db/millrace MILLRACE_CLUSTER_SECRET=...
  millrace sidecar --listen 0.0.0.0:7000 --advertise node-1:7000 &
  millrace serve --sidecar 127.0.0.1:7000")]
pub struct Arguments {
    /// Address for this node's server and for other sidecars
    #[arg(long, env = "MILLRACE_LISTEN", value_name = "HOST:PORT", value_parser = host_and_port)]
    listen: String,

    /// Address at which every sidecar, this one too, reaches this one [default: --listen]
    #[arg(long, env = "MILLRACE_ADVERTISE", value_name = "HOST:PORT", value_parser = host_and_port)]
    advertise: Option<String>,

    /// postgres://USER:PASSWORD@HOST/DATABASE, as the servers have it
    #[arg(long, env = "MILLRACE_DATABASE_URL", value_name = "URL", hide_env_values = true)]
    database_url: String,

    #[command(flatten)]
    database_wait: DatabaseWait,

    /// What all the cluster's nodes share: at least 16 characters. Prefer the variable, since other users can see flags
    #[arg(long, env = "MILLRACE_CLUSTER_SECRET", value_name = "SECRET", hide_env_values = true)]
    #[arg(allow_hyphen_values = true)]
    cluster_secret: String,

    /// Turns on TLS: a PEM certificate for the advertised host, as both server and client
    #[arg(long, env = "MILLRACE_TLS_CERT", value_name = "FILE", requires_all = ["tls_key", "tls_ca"])]
    tls_cert: Option<PathBuf>,

    /// Its PEM key
    #[arg(long, env = "MILLRACE_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,

    /// The PEM certificate of the authority that signed every sidecar's
    #[arg(long, env = "MILLRACE_TLS_CA", value_name = "FILE", requires = "tls_cert")]
    tls_ca: Option<PathBuf>,

    /// How the log is written, on standard error
    #[arg(long, env = "MILLRACE_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub(super) log_format: LogFormat,
}

/// For `serve`.
#[derive(Args)]
pub struct SidecarFlags {
    /// This node's `millrace sidecar`, for models with several ranks
    #[arg(long, env = "MILLRACE_SIDECAR", value_name = "HOST:PORT", value_parser = host_and_port)]
    #[arg(requires_all = ["cluster_secret", "database_url"])]
    sidecar: Option<String>,

    /// Turns on TLS to the sidecar: the PEM certificate of the authority that signed its own
    #[arg(long, env = "MILLRACE_SIDECAR_CA", value_name = "FILE", requires = "sidecar")]
    sidecar_ca: Option<PathBuf>,

    /// What all the cluster's nodes share: at least 16 characters. Prefer the variable, since other users can see flags
    #[arg(long, env = "MILLRACE_CLUSTER_SECRET", value_name = "SECRET", hide_env_values = true)]
    #[arg(allow_hyphen_values = true)]
    cluster_secret: Option<String>,
}

impl SidecarFlags {
    /// A node may have one environment for both processes. Its server must not start to refuse plain HTTP by accident.
    pub fn check_certificate_is_not_its_own(&self) -> Result<()> {
        let has_all = ["MILLRACE_TLS_CERT", "MILLRACE_TLS_CA"].iter().all(|name| std::env::var_os(name).is_some());
        ensure!(
            !has_all || self.sidecar.is_none() || self.sidecar_ca.is_some(),
            "MILLRACE_TLS_CERT would turn on TLS for this server's port, and with MILLRACE_TLS_CA it looks meant for the \
             sidecar; set them only for that, or add --sidecar-ca if both are to have TLS"
        );
        Ok(())
    }

    pub fn contact(&self) -> Result<Option<SidecarContact>> {
        let (Some(address), Some(text)) = (&self.sidecar, &self.cluster_secret) else { return Ok(None) };
        let trust = |path: &PathBuf| {
            ClientTls::trusting(&read_pem("--sidecar-ca", path)?).map_err(|why| anyhow!("--sidecar-ca: {why}"))
        };
        let tls = self.sidecar_ca.as_ref().map(trust).transpose()?;
        Ok(Some(SidecarContact { address: address.clone(), secret: secret(text)?, tls }))
    }
}

/// Not a value parser, since a usage error would print the secret.
fn secret(text: &str) -> Result<Secret> {
    ensure!(
        text.len() >= MIN_SECRET_LEN,
        "--cluster-secret needs at least {MIN_SECRET_LEN} characters; make one with `openssl rand -hex 32`"
    );
    Ok(Secret::new(text))
}

fn host_and_port(text: &str) -> Result<String> {
    let authority = text.parse::<axum::http::uri::Authority>().ok().filter(|_| !text.contains('@'));
    let is_whole = authority.is_some_and(|it| !it.host().is_empty() && it.port_u16().is_some());
    ensure!(is_whole, "expected HOST:PORT, as in 10.0.0.1:7000");
    Ok(text.into())
}

impl Arguments {
    fn tls(&self) -> Result<Option<Tls>> {
        let (Some(certificate), Some(key), Some(authority)) = (&self.tls_cert, &self.tls_key, &self.tls_ca) else {
            return Ok(None);
        };
        let (certificate, key) = (read_pem("--tls-cert", certificate)?, read_pem("--tls-key", key)?);
        let tls = Tls::new(&certificate, &key, &read_pem("--tls-ca", authority)?);
        tls.map(Some).map_err(|why| anyhow!("--tls-cert, --tls-key and --tls-ca: {why}"))
    }

    fn advertised(&self, bound: SocketAddr) -> Result<String> {
        let own = || if self.listen.ends_with(":0") { bound.to_string() } else { self.listen.clone() };
        let address = self.advertise.clone().unwrap_or_else(own);
        ensure!(
            !address.parse::<SocketAddr>().is_ok_and(|it| it.ip().is_unspecified()),
            "other nodes cannot reach this one at {address}; say where they can with --advertise HOST:PORT"
        );
        Ok(address)
    }
}

pub fn run(arguments: Arguments) -> Result<()> {
    host::raise_open_file_limit();
    let runtime = tokio::runtime::Runtime::new().context("cannot start the sidecar's threads")?;
    let outcome = runtime.block_on(serve(arguments));
    runtime.shutdown_background();
    outcome
}

async fn serve(arguments: Arguments) -> Result<()> {
    let (tls, secret) = (arguments.tls()?, secret(&arguments.cluster_secret)?);
    let failure = || format!("cannot listen on {}", arguments.listen);
    let addresses = connections::addresses(&arguments.listen).await.with_context(failure)?;
    let listener = connections::listen(&addresses).with_context(failure)?;
    let bound = listener.local_addr()?;
    let address = arguments.advertised(bound)?;
    let location = Location::postgres(&arguments.database_url).context("--database-url")?;
    let store = arguments.database_wait.open(&location).await?;

    let mut stops = Stops::listen()?;
    // A closed standard output is no reason not to serve.
    let _ = writeln!(std::io::stdout(), "Millrace's sidecar is listening on {bound}, as {address}");
    let directory = StoredDirectory { store, cluster: secret.cluster().into() };
    let sidecar = Sidecar::new(Config { address, secret, tls, patience: PATIENCE });
    let stop = async {
        stops.next().await;
        let drain = async {
            if tokio::time::timeout(DRAIN_PATIENCE, sidecar.detached()).await.is_err() {
                sidecar.leave();
                sidecar.detached().await;
            }
        };
        tokio::select! {
            () = drain => {}
            () = stops.next() => {}
        }
    };
    sidecar.run(listener, &directory, stop).await;
    Ok(())
}
