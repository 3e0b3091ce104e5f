//! Accepting connections, and ending them: when they stall, when they are too many, and when the server stops.

mod backlog;
mod body;
mod connection;
mod handshake;
mod reply;
mod socket;
mod stream_handle;
mod tls;

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use millrace_engine::host;
use prometheus_client::metrics::gauge::Gauge;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_rustls::TlsAcceptor;

pub use self::handshake::Cleartext;
pub use self::stream_handle::StreamHandle;
pub use self::tls::{TlsFiles, read_pem};
use crate::api::Api;

const BACKLOG: u32 = 4096;
const MAX_CONNECTIONS: u64 = 1 << 20;
/// The descriptors that connections leave for the store, uploads and the cache, if that is under half of them.
const RESERVED_FILES: u64 = 256;
/// How long a client may stall while others wait for its place, or while the server is stopping.
const SHORT_PATIENCE: Duration = Duration::from_secs(5);
/// When the server stops, a busy client has this long to be told in a reply, and not by a close that races its request.
const DRAIN_GRACE: Duration = Duration::from_millis(250);
/// How often a connection is looked at. Counting these keeps clocks and timers off a request's path.
const TICK: Duration = Duration::from_millis(500);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// Those that `--listen` names.
pub async fn addresses(listen: &str) -> anyhow::Result<Vec<SocketAddr>> {
    let advice = "write HOST:PORT, as in 127.0.0.1:8000, or 0.0.0.0:8000 for other machines";
    let found = tokio::net::lookup_host(listen).await;
    found.map(Vec::from_iter).map_err(|error| anyhow::anyhow!("{error}; {advice}"))
}

/// Listens on the first of the addresses that works.
pub fn listen(addresses: &[SocketAddr]) -> io::Result<TcpListener> {
    let listen = |address: SocketAddr| {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    let none = Err(io::Error::other("the name has no address"));
    let listener = addresses.iter().fold(none, |listener, &address| listener.or_else(|_| listen(address)));
    listener.map_err(|error| match error.kind() {
        io::ErrorKind::AddrInUse => io::Error::other(format!("{error}; stop what has that port, or change --listen")),
        _ => error,
    })
}

pub struct Connections {
    api: Api,
    tls: Option<TlsAcceptor>,
    idle_timeout: Duration,
    /// How long a stop waits for clients that are still sending or reading.
    drain_timeout: Duration,
    /// The connections that speak HTTP/2, or have yet to say.
    http2: AtomicU32,
    capacity: u32,
    places: Arc<Semaphore>,
    open: Gauge,
    draining_since: OnceLock<Instant>,
}

impl Connections {
    pub fn new(
        api: Api,
        tls: Option<TlsAcceptor>,
        idle_timeout: Duration,
        drain_timeout: Duration,
        open: Gauge,
    ) -> Arc<Self> {
        let files = host::raise_open_file_limit();
        let capacity = (files - RESERVED_FILES.min(files / 2)).min(MAX_CONNECTIONS) as u32;
        let places = Arc::new(Semaphore::new(capacity as usize));
        Arc::new(Self {
            api,
            tls,
            idle_timeout,
            drain_timeout,
            http2: AtomicU32::new(0),
            capacity,
            places,
            open,
            draining_since: OnceLock::new(),
        })
    }

    /// Serves new connections until `stop`, and then closes the port.
    pub async fn accept(self: &Arc<Self>, listener: TcpListener, stop: impl Future<Output = ()>) {
        let mut warned: Option<Instant> = None;
        let mut warn = |why: &dyn std::fmt::Display| {
            if warned.is_none_or(|time| time.elapsed() > WARNING_INTERVAL) {
                warned = Some(Instant::now());
                tracing::warn!(limit = self.capacity, "new connections must wait: {why}");
            }
        };
        let accepting = async {
            loop {
                if self.is_crowded() {
                    warn(&"too many are open; raise the limit on open files");
                }
                let place = self.places.clone().acquire_owned().await.expect("the semaphore is never closed");
                match listener.accept().await {
                    Ok((stream, _)) => self.spawn(stream, place),
                    Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                    Err(error) => {
                        warn(&error);
                        tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                    }
                }
            }
        };
        tokio::select! {
            () = stop => {}
            () = accepting => {}
        }
        // Clients in the backlog have connected, and may have sent their requests.
        let Ok(listener) = listener.into_std() else { return };
        while let Ok(place) = self.places.clone().try_acquire_owned()
            && let Ok((stream, _)) = listener.accept()
            && let Ok(stream) = stream.set_nonblocking(true).and_then(|()| TcpStream::from_std(stream))
        {
            self.spawn(stream, place);
        }
    }

    fn spawn(self: &Arc<Self>, stream: TcpStream, place: OwnedSemaphorePermit) {
        let all = self.clone();
        tokio::spawn(async move {
            all.open.inc();
            connection::serve(&all, stream).await;
            all.open.dec();
            drop(place);
        });
    }

    /// Waits until every accepted request is answered. Deadlines bound the work, and `drain_timeout` the clients.
    pub async fn drain(&self) {
        self.draining_since.get_or_init(Instant::now);
        drop(self.places.acquire_many(self.capacity).await);
    }

    fn is_past_grace(&self) -> bool {
        self.draining_since.get().is_some_and(|since| since.elapsed() > DRAIN_GRACE)
    }

    fn is_overdue(&self) -> bool {
        self.draining_since.get().is_some_and(|since| since.elapsed() > self.drain_timeout)
    }

    fn is_crowded(&self) -> bool {
        self.places.available_permits() == 0
    }

    /// How long a client may now stall.
    fn patience(&self) -> Duration {
        let is_hurried = self.is_crowded() || self.draining_since.get().is_some();
        if is_hurried { self.idle_timeout.min(SHORT_PATIENCE) } else { self.idle_timeout }
    }
}
