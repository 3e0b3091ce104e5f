//! The sidecar, its gRPC protocol and its client. The C rules are in `docs/architecture.md`.
//!
//! Sidecars find each other, elect a leader and resolve groups over gRPC. They also join servers by *links*: byte
//! streams that they relay without reading, over which requests and tensors travel.

mod frame;
mod instance;
pub mod member;
#[cfg(target_os = "linux")]
mod pipe;
mod relay;
mod secret;
pub mod sidecar;
mod socket;
mod tls;

use std::time::Duration;

use millrace_ir::{Error, ErrorKind};
use tonic::Status;
pub use tonic::async_trait;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};

use self::proto::sidecar_client::SidecarClient;
pub use self::secret::Secret;
pub use self::tls::{ClientTls, Tls};

pub mod proto {
    tonic::include_proto!("millrace.cluster");
}

/// A process that is silent for this long is lost.
pub const PATIENCE: Duration = Duration::from_secs(10);

/// The period of pings, leases' renewals and other upkeep.
fn beat(patience: Duration) -> Duration {
    patience / 10
}

type Client = SidecarClient<InterceptedService<Channel, Secret>>;

/// To a sidecar's gRPC service. The connection fails when that falls silent, and so ends the calls on it.
async fn connect(
    address: &str,
    secret: &Secret,
    tls: Option<&ClientTls>,
    patience: Duration,
) -> Result<Client, Status> {
    let failed = |error: tonic::transport::Error| Status::from_error(error.into());
    let endpoint = match tls {
        Some(tls) => Endpoint::from_shared(format!("https://{address}"))
            .and_then(|endpoint| endpoint.tls_config(tls.for_grpc(address).timeout(patience / 2))),
        None => Endpoint::from_shared(format!("http://{address}")),
    };
    let endpoint = endpoint
        .map_err(failed)?
        .connect_timeout(patience / 2)
        .http2_keep_alive_interval(beat(patience))
        .keep_alive_timeout(patience - beat(patience))
        .keep_alive_while_idle(true);
    Ok(SidecarClient::with_interceptor(endpoint.connect().await.map_err(failed)?, secret.clone()))
}

fn unavailable(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}

/// A failed call's reason, down to the socket's where there is one.
fn reason(status: &Status) -> String {
    let causes = std::iter::successors(std::error::Error::source(status), |cause| cause.source());
    causes.last().map_or_else(|| status.message().to_owned(), ToString::to_string)
}

impl proto::Device {
    fn node(&self) -> proto::NodeId {
        self.node.clone().unwrap_or_default()
    }
}

impl proto::Node {
    /// By index.
    fn working_devices(&self) -> impl Iterator<Item = proto::Device> {
        let working = (0..self.device_count).filter(|index| !self.failed_devices.contains(index));
        working.map(|index| proto::Device { node: self.id.clone(), index })
    }

    fn has_lost(&self, device: &proto::Device) -> bool {
        device.node == self.id && self.failed_devices.contains(&device.index)
    }
}

impl proto::Group {
    fn overlaps(&self, other: &Self) -> bool {
        self.devices.iter().any(|device| other.devices.contains(device))
    }

    fn id(&self) -> proto::GroupId {
        self.id.clone().unwrap_or_default()
    }

    /// Each once, in rank order.
    fn nodes(&self) -> Vec<proto::NodeId> {
        let mut nodes: Vec<_> = self.devices.iter().map(proto::Device::node).collect();
        nodes.dedup();
        nodes
    }

    /// As in "rank 1 (10.0.0.2:7000), rank 2 (10.0.0.3:7000)".
    fn name_ranks(&self, ranks: impl IntoIterator<Item = usize>) -> String {
        let name = |rank: usize| format!("rank {rank} ({})", self.devices[rank].node().address);
        ranks.into_iter().map(name).collect::<Vec<_>>().join(", ")
    }
}
