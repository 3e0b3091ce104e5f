//! The process beside each server.

mod directory;
mod leader;
mod local;
mod peers;
pub(crate) mod placement;
mod preface;
mod service;
mod tunnel;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::transport::Server;

use self::directory::Leadership;
pub use self::directory::{Directory, Entry, Lease, Roster};
use self::leader::Leader;
use self::local::Attachment;
use self::peers::Peers;
use self::preface::Prefaced;
use self::service::Service;
use crate::frame::LINK_BYTE;
use crate::proto::sidecar_server::SidecarServer;
use crate::relay::Hop;
use crate::tls::{self, Tls};
use crate::{Secret, beat, socket};

const TLS_HANDSHAKE_BYTE: u8 = 0x16;

pub struct Config {
    /// `HOST:PORT` at which other sidecars reach this one. It is also the node's name.
    pub address: String,
    pub secret: Secret,
    pub tls: Option<Tls>,
    pub patience: Duration,
}

pub struct Sidecar {
    config: Config,
    incarnation: u64,
    attachment: watch::Sender<Option<Arc<Attachment>>>,
    peers: Peers,
    leadership: watch::Sender<Leadership>,
    leader: Leader,
    stopped: CancellationToken,
}

/// Connections on their way to the gRPC service.
#[derive(Clone)]
struct GrpcQueues {
    uncertified: mpsc::UnboundedSender<Prefaced>,
    /// Their clients have shown a certificate, as other sidecars do.
    certified: mpsc::UnboundedSender<Prefaced>,
}

impl Sidecar {
    pub fn new(config: Config) -> Arc<Self> {
        Arc::new(Self {
            leader: Leader::new(config.patience),
            config,
            incarnation: fastrand::u64(1..1 << 63),
            attachment: watch::Sender::default(),
            peers: Peers::default(),
            leadership: watch::Sender::default(),
            stopped: CancellationToken::new(),
        })
    }

    /// Serves until `stop`, and then takes this sidecar out of the directory.
    pub async fn run(self: &Arc<Self>, listener: TcpListener, directory: &dyn Directory, stop: impl Future) {
        if listener.local_addr().is_ok_and(|address| address.ip().is_loopback()) {
            socket::stop_pacing(&listener);
        }
        let stopped = self.stopped.clone().drop_guard();
        let (uncertified, certified) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        tokio::select! {
            _ = stop => {}
            () = self.accept(listener, GrpcQueues { uncertified: uncertified.0, certified: certified.0 }) => {}
            () = self.serve_grpc(uncertified.1, false) => {}
            () = self.serve_grpc(certified.1, true) => {}
            () = self.follow(directory) => {}
        }
        drop(stopped);
        let _ = tokio::time::timeout(self.beat(), directory.leave(&self.entry())).await;
    }

    /// Waits until no server is attached.
    pub async fn detached(&self) {
        let _ = self.attachment.subscribe().wait_for(Option::is_none).await;
    }

    fn beat(&self) -> Duration {
        beat(self.config.patience)
    }

    /// Whether a connection is good enough for another sidecar. A server shows its own no certificate.
    fn check_certified(&self, is_certified: bool) -> Result<(), String> {
        let is_enough = is_certified || self.config.tls.is_none();
        is_enough.then_some(()).ok_or_else(|| {
            format!("sidecar {} takes only TLS with a certificate from other sidecars", self.config.address)
        })
    }

    fn spawn(&self, task: impl Future<Output: Send> + Send + 'static) {
        tokio::spawn(self.stopped.clone().run_until_cancelled_owned(task));
    }

    async fn accept(self: &Arc<Self>, listener: TcpListener, grpc: GrpcQueues) {
        loop {
            let (stream, from) = match listener.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(self.beat()).await;
                    continue;
                }
            };
            let (sidecar, grpc) = (self.clone(), grpc.clone());
            self.spawn(async move {
                let sorted = tokio::time::timeout(sidecar.config.patience, sidecar.sort(stream, &grpc));
                match sorted.await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                    Ok(Some(hop)) => sidecar.serve_link(hop).await,
                    Ok(None) => {}
                    Err(error) => tracing::debug!(%from, %error, "dropped a connection"),
                }
            });
        }
    }

    /// Hands a connection to gRPC, or gives it back if it is a link.
    async fn sort(&self, stream: TcpStream, grpc: &GrpcQueues) -> io::Result<Option<Hop>> {
        stream.set_nodelay(true)?;
        let mut first = [0];
        stream.peek(&mut first).await?;
        let (queue, stream) = match (first[0], &self.config.tls) {
            (LINK_BYTE, _) => return Ok(Some(Hop::Plain(stream))),
            (TLS_HANDSHAKE_BYTE, Some(tls)) => match tls.accept(stream).await? {
                stream if tls::is_link(&stream) => return Ok(Some(Hop::Secure(Box::new(stream.into())))),
                stream if stream.get_ref().1.peer_certificates().is_some() => {
                    (&grpc.certified, Prefaced::read(stream).await?)
                }
                stream => (&grpc.uncertified, Prefaced::read(stream).await?),
            },
            _ => (&grpc.uncertified, Prefaced::read(stream).await?),
        };
        let _ = queue.send(stream);
        Ok(None)
    }

    async fn serve_grpc(self: &Arc<Self>, connections: mpsc::UnboundedReceiver<Prefaced>, is_certified: bool) {
        let (secret, service) = (self.config.secret.clone(), Service { sidecar: self.clone(), is_certified });
        let served = Server::builder()
            .http2_keepalive_interval(Some(self.beat()))
            .http2_keepalive_timeout(Some(self.config.patience - self.beat()))
            .add_service(SidecarServer::with_interceptor(service, move |request| secret.check(request)))
            .serve_with_incoming(UnboundedReceiverStream::new(connections).map(Ok::<_, io::Error>));
        if let Err(error) = served.await {
            tracing::error!(%error, "gRPC has stopped");
        }
    }
}
