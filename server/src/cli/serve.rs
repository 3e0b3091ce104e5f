//! `millrace serve`.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum, value_parser};
use millrace_engine::devices::{Devices, open_gpus};
use millrace_engine::host;
use millrace_engine::keys::AdminKey;
use millrace_engine::upkeep;
use millrace_engine::{Engine, Limits};
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::database_wait::DatabaseWait;
use super::logging::LogFormat;
use super::positive_duration as timeout;
use super::sidecar::SidecarFlags;
use super::sources::{self, DataFolder, ModelPath};
use super::storage::Storage;
use crate::api::{Api, Origin, Sites};
use crate::connections::{self, Connections, TlsFiles};

/// Differs between any two builds that could compile a program differently.
const BUILD: &str = env!("MILLRACE_BUILD");

/// Spare blocking threads take work in turn, so with a longer life a trickle would keep all that a burst once needed.
const SPARE_THREAD_LIFE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum DeviceChoice {
    /// CUDA if a GPU works, and otherwise the CPU
    Auto,
    Cpu,
    /// Every visible GPU, or exit if none works
    #[value(alias = "gpu")]
    Cuda,
}

impl DeviceChoice {
    fn open(self, threads: usize, gpu_memory_limit: Option<usize>, data_folder: &Path) -> Result<Devices> {
        let pool = match self {
            Self::Cpu => Err("--device is cpu".into()),
            _ => {
                let (pool, _) = open_gpus(gpu_memory_limit, Some(&data_folder.join("cache.kernels")));
                pool.map_err(|reason| format!("CUDA is not usable: {reason}"))
            }
        };
        match pool {
            Err(reason) if self == Self::Cuda => {
                bail!("--device cuda: {reason}; `millrace doctor` says what to install")
            }
            pool => Ok(Devices::new(threads, pool)),
        }
    }
}
/// The most models for which the start-up message shows a request.
const MAX_GREETED: usize = 16;

#[derive(Args)]
#[command(after_help = "Examples:
  millrace serve model.onnx
  millrace serve embed=hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
  millrace serve ./model_repository       # Triton's; its folders keep their numbers
  millrace serve --database-url postgres://millrace@db/millrace --listen 0.0.0.0:8000")]
pub struct Arguments {
    /// An ONNX file, a JSON program, a checkpoint's folder, a Triton model repository or
    /// hf://OWNER/REPO[@REVISION][/FILE]. NAME defaults to the file's stem, the folder's name or REPO
    #[arg(value_name = "[NAME=]PATH", value_parser = ModelPath::parse)]
    models: Vec<ModelPath>,

    /// Address to serve on
    #[arg(long, env = "MILLRACE_LISTEN", value_name = "HOST:PORT", default_value = "127.0.0.1:8000")]
    listen: String,

    /// Turns on TLS: a PEM certificate, followed by any intermediates. It is read again when it changes
    #[arg(long, env = "MILLRACE_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,

    /// Its PEM key
    #[arg(long, env = "MILLRACE_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,

    #[command(flatten)]
    storage: Storage,

    #[command(flatten)]
    database_wait: DatabaseWait,

    /// Where models run
    #[arg(long, env = "MILLRACE_DEVICE", default_value = "auto")]
    device: DeviceChoice,

    /// Compute threads [default: the cores that cgroups allow]
    #[arg(long, env = "MILLRACE_THREADS", value_name = "COUNT", value_parser = value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,

    /// Bound on loaded models, sequences, compilations and requests together [default: 80% of what cgroups allow]
    #[arg(long, env = "MILLRACE_MEMORY_LIMIT", value_name = "SIZE", value_parser = memory_size)]
    memory_limit: Option<ByteSize>,

    /// Bound on the weights and working memory on each GPU [default: 90% of its memory]
    #[arg(long, env = "MILLRACE_GPU_MEMORY_LIMIT", value_name = "SIZE", value_parser = memory_size)]
    gpu_memory_limit: Option<ByteSize>,

    /// Bound on the packed weights that are kept on disk
    #[arg(long, env = "MILLRACE_CACHE_LIMIT", value_name = "SIZE", default_value = "50GiB")]
    cache_limit: ByteSize,

    /// Largest inference body, after decompression
    #[arg(long, env = "MILLRACE_MAX_REQUEST_BYTES", value_name = "SIZE", default_value = "256MiB")]
    max_request_bytes: ByteSize,

    /// Largest upload
    #[arg(long, env = "MILLRACE_MAX_PROGRAM_BYTES", value_name = "SIZE", default_value = "32GiB")]
    max_program_bytes: ByteSize,

    /// Queue and run time of a request that names no timeout; in generation, the wait for each token
    #[arg(long, env = "MILLRACE_REQUEST_TIMEOUT", value_name = "TIME", default_value = "60s", value_parser = timeout)]
    request_timeout: Duration,

    /// How long a connection may sit idle, or a client stall in sending a request or reading a reply
    #[arg(long, env = "MILLRACE_IDLE_TIMEOUT", value_name = "TIME", default_value = "75s", value_parser = timeout)]
    idle_timeout: Duration,

    /// Turns authentication on. At least 16 characters; prefer the variable, since other users can see flags
    #[arg(long, env = "MILLRACE_ADMIN_KEY", value_name = "KEY", hide_env_values = true, allow_hyphen_values = true)]
    admin_key: Option<String>,

    /// Other sites whose pages may call the server, as in https://app.example; repeat it, or use commas
    #[arg(long, env = "MILLRACE_CORS_ORIGIN", value_name = "ORIGIN", value_delimiter = ',', value_parser = Origin::parse)]
    cors_origin: Vec<Origin>,

    #[command(flatten)]
    sidecar: SidecarFlags,

    /// How the log is written, on standard error
    #[arg(long, env = "MILLRACE_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub(super) log_format: LogFormat,

    /// Serve on any address and host name with no key, unless the store has keys. Whoever can connect can upload, run
    /// and delete models
    #[arg(long, env = "MILLRACE_ALLOW_ANONYMOUS", value_parser = BoolishValueParser::new())]
    allow_anonymous: bool,
}

fn memory_size(text: &str) -> Result<ByteSize> {
    ensure!(!text.parse().is_ok_and(|bytes: u64| bytes < 1 << 20), "that is {text} bytes; give a unit, as in 4GiB");
    text.parse().map_err(anyhow::Error::msg)
}

impl Arguments {
    fn limits(&self) -> Limits {
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        Limits {
            threads: self.threads.map_or_else(cores, usize::from),
            memory_bytes: self.memory_limit.map_or_else(|| host::memory_bytes() / 5 * 4, |size| size.0),
            cache_bytes: self.cache_limit.0,
            request_bytes: self.max_request_bytes.0,
            program_bytes: self.max_program_bytes.0,
            request_timeout: self.request_timeout,
        }
    }

    fn may_face_the_network(&self) -> bool {
        self.admin_key.is_some() || self.allow_anonymous
    }

    async fn bind(&self) -> Result<TcpListener> {
        let failure = || format!("cannot listen on {}", self.listen);
        let addresses = connections::addresses(&self.listen).await.with_context(failure)?;
        ensure!(
            self.may_face_the_network() || addresses.iter().all(|address| address.ip().is_loopback()),
            "{} is not a loopback address, and whoever can reach it could upload, run and delete models; \
             set --admin-key, or pass --allow-anonymous if that is what you want",
            self.listen
        );
        connections::listen(&addresses).with_context(failure)
    }
}

pub fn run(arguments: Arguments) -> Result<()> {
    host::tune_heap();
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().thread_keep_alive(SPARE_THREAD_LIFE).build();
    let runtime = runtime.context("cannot start the server's threads")?;
    let _exporting = super::traces::start();
    let outcome = runtime.block_on(serve(arguments));
    runtime.shutdown_background();
    outcome
}

async fn serve(arguments: Arguments) -> Result<()> {
    let admin_key = arguments.admin_key.as_deref().map(AdminKey::new).transpose().context("--admin-key")?;
    if admin_key.is_some() && arguments.allow_anonymous {
        tracing::warn!("--allow-anonymous has no effect with --admin-key: requests need a key");
    }
    arguments.sidecar.check_certificate_is_not_its_own()?;
    let tls_files = arguments.tls_cert.clone().zip(arguments.tls_key.clone());
    let tls = tls_files.map(|(certificate, key)| TlsFiles { certificate, key }.acceptor()).transpose()?;
    // Bound first, so that a taken port fails at once and early clients wait instead of being refused.
    let listener = arguments.bind().await?;
    let (folder, limits) = (arguments.storage.folder()?, arguments.limits());
    let location = arguments.storage.location(&folder)?;
    let mut data_folder = DataFolder::inspect(&folder, &location);
    super::private_folder::prepare(&folder)?;
    let gpu_memory_limit = arguments.gpu_memory_limit.map(|size| size.0 as usize);
    let devices = arguments.device.open(limits.threads, gpu_memory_limit, &folder)?;
    tracing::info!("running on {devices}");
    let store = arguments.database_wait.open(&location).await?;
    let engine =
        Engine::start(store, devices, &folder.join("cache"), limits, BUILD, arguments.sidecar.contact()?).await?;
    let membership = engine.cluster.join();
    tracing::info!("storing models in {location}");
    if admin_key.is_none() && engine.keys.has_had_keys() {
        tracing::warn!("the store has keys, so requests need one, though there is no --admin-key");
    }

    let named = sources::store_all(&arguments.models, &engine, &location, &mut data_folder).await?;
    let upkeep = upkeep::start(&engine, named.clone());
    let mut stops = Stops::listen()?;
    greet(listener.local_addr()?, &engine, &named, &arguments);

    let sites = Sites { allow_any_host: arguments.may_face_the_network(), others: arguments.cors_origin };
    let api = Api::new(engine.clone(), admin_key, sites);
    let open = engine.metrics.open_connections.clone();
    let connections = Connections::new(api, tls, arguments.idle_timeout, limits.request_timeout, open);
    connections.accept(listener, stops.next()).await;

    tracing::info!("finishing the requests in flight; signal again to stop at once");
    let drain = async {
        connections.drain().await;
        engine.uploads.drain().await;
        engine.cluster.drain().await;
    };
    tokio::select! {
        () = drain => {}
        () = stops.next() => tracing::warn!("stopping with connections still open"),
    }
    drop((upkeep, membership));
    // Everything acknowledged is durable already, so a store that is slow to close is not waited for.
    let close = async {
        engine.cluster.leave().await;
        engine.store.close().await;
    };
    let _ = tokio::time::timeout(Duration::from_secs(2), close).await;
    Ok(())
}

pub(super) struct Stops {
    terminate: Signal,
    interrupt: Signal,
}

impl Stops {
    pub fn listen() -> Result<Self> {
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    pub async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}

fn greet(mut address: SocketAddr, engine: &Engine, named: &[String], arguments: &Arguments) {
    let scheme = if arguments.tls_cert.is_some() { "https" } else { "http" };
    let mut text = format!("Millrace is listening on {scheme}://{address}\n");
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let url = format!("{scheme}://{address}");
    let models = match named {
        [] => engine.catalog.page("", MAX_GREETED, |_| true),
        _ => named.iter().filter_map(|name| engine.catalog.model(name).ok()).collect(),
    };
    let versions = models.iter().map(|model| model.route().heaviest().clone()).enumerate();
    // Requests for tensors are long, and one shows the form.
    let shown = versions.filter(|(index, version)| *index == 0 || version.signature.task.is_some()).take(MAX_GREETED);
    let mut samples = Vec::from_iter(shown.map(|(_, version)| super::sample::curl_line(&url, &version)));
    if samples.is_empty() {
        samples.push(format!("curl --data-binary @model.onnx {url}/v1/models/my-model/versions"));
    }
    let key = match arguments.admin_key {
        Some(_) => r#" -H "Authorization: Bearer $MILLRACE_ADMIN_KEY""#,
        None if engine.keys.has_had_keys() => r#" -H "Authorization: Bearer $MILLRACE_KEY""#,
        None => "",
    };
    if arguments.tls_cert.is_some() {
        text += "Clients need a host that the certificate names, and to trust its authority: curl's flag is --cacert\n";
    }
    text.extend(samples.iter().map(|sample| format!("Try: {sample}{key}\n")));
    // A closed standard output is no reason not to serve.
    let _ = std::io::stdout().write_all(text.as_bytes());
}
