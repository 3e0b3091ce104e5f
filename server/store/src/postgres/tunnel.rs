//! Carries sqlx's connections from a loopback port to Postgres, over TLS.
//!
//! sqlx's own TLS trusts the system's authorities beside one that is named, and reads no revocation list. It takes
//! neither a verifier nor a socket, so this is the one way to check each connection as its URL asks.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::ServerName;
use subtle::ConstantTimeEq;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::tls::Tls;
use crate::connect::CONNECT_TIMEOUT;
use crate::{Error, Result};

/// The SQLSTATEs with which the tunnel passes its own failures to sqlx.
pub(crate) const UNREACHABLE: &str = "MR001";
pub(crate) const REFUSED: &str = "MR002";

const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];
/// Postgres's own limit.
const MAX_STARTUP_BYTES: u32 = 10_000;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

struct Failure(&'static str, String);

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            // As rustls reports its errors.
            io::ErrorKind::InvalidData => Self(REFUSED, format!("TLS failed: {error}")),
            _ => Self(UNREACHABLE, error.to_string()),
        }
    }
}

pub(super) struct Tunnel {
    name: ServerName<'static>,
    address: (String, u16),
    tls: Tls,
    secret: String,
}

impl Tunnel {
    pub fn new(host: &str, address: Option<IpAddr>, port: u16, tls: Tls) -> Result<Self> {
        let name =
            ServerName::try_from(host.to_owned()).map_err(|error| Error::Location(format!("its host: {error}")))?;
        let mut secret = [0; 16];
        getrandom::fill(&mut secret).map_err(|error| io::Error::other(error.to_string()))?;
        let address = (address.map_or_else(|| host.into(), |address| address.to_string()), port);
        Ok(Self { name, address, tls, secret: format!("{:032x}", u128::from_ne_bytes(secret)) })
    }

    /// A client's `application_name` must start with this. Other users of the machine can reach the port, and must not
    /// get to log in with this one's certificate.
    pub fn secret(&self) -> &str {
        &self.secret
    }

    pub async fn open(self, tasks: &mut JoinSet<()>) -> io::Result<SocketAddr> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let (entrance, tunnel) = (listener.local_addr()?, Arc::new(self));
        tasks.spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                match listener.accept().await {
                    Ok((client, _)) => drop(connections.spawn(tunnel.clone().carry(client))),
                    Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
                }
                while connections.try_join_next().is_some() {}
            }
        });
        Ok(entrance)
    }

    async fn carry(self: Arc<Self>, mut client: TcpStream) -> io::Result<()> {
        client.set_nodelay(true)?;
        let startup = timeout(CONNECT_TIMEOUT, self.admit(&mut client)).await??;
        let server = match timeout(CONNECT_TIMEOUT, self.connect()).await? {
            Ok(server) => server,
            Err(Failure(code, message)) => {
                let fields = format!("SFATAL\0C{code}\0M{message}\0\0");
                return client.write_all(&[&b"E"[..], &with_length(fields.as_bytes())].concat()).await;
            }
        };
        let ((from_client, mut to_client), (mut from_server, mut to_server)) =
            (client.split(), tokio::io::split(server));
        let mut from_client = startup.as_slice().chain(from_client);
        // Neither side says more once the other has closed, and a silent server must not keep the sockets open.
        tokio::select! {
            sent = tokio::io::copy(&mut from_client, &mut to_server) => sent.map(drop),
            received = tokio::io::copy(&mut from_server, &mut to_client) => received.map(drop),
        }
    }

    /// Gives the client's startup message, less the secret.
    async fn admit(&self, client: &mut TcpStream) -> io::Result<Vec<u8>> {
        const BEFORE_SECRET: &[u8] = b"\0application_name\0";
        let stranger = || io::Error::from(io::ErrorKind::PermissionDenied);
        let length = client.read_u32().await?.checked_sub(4).filter(|&length| length <= MAX_STARTUP_BYTES);
        let mut body = vec![0; length.ok_or_else(stranger)? as usize];
        client.read_exact(&mut body).await?;

        let found = body.windows(BEFORE_SECRET.len()).rposition(|it| it == BEFORE_SECRET);
        let start = found.ok_or_else(stranger)? + BEFORE_SECRET.len();
        let secret = start..start + self.secret.len();
        if !body.get(secret.clone()).is_some_and(|given| given.ct_eq(self.secret.as_bytes()).into()) {
            return Err(stranger());
        }
        body.drain(secret);
        Ok(with_length(&body))
    }

    async fn connect(&self) -> Result<TlsStream<TcpStream>, Failure> {
        let tls = self.tls.clone();
        let client = tokio::task::spawn_blocking(move || tls.client()).await.map_err(io::Error::other)?;
        let client = TlsConnector::from(Arc::new(client.map_err(|why| Failure(REFUSED, why))?));

        let mut server = TcpStream::connect(&self.address).await?;
        server.set_nodelay(true)?;
        server.write_all(&SSL_REQUEST).await?;
        match server.read_u8().await? {
            b'S' => Ok(client.connect(self.name.clone(), server).await?),
            // It has no process to spare. The text cannot be trusted, since it comes before TLS.
            b'E' => Err(Failure(UNREACHABLE, "it sent an error in place of TLS".into())),
            _ => Err(Failure(
                REFUSED,
                "TLS is asked for, by the URL or a PG* variable, and it does not offer TLS".into(),
            )),
        }
    }
}

fn with_length(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32 + 4).to_be_bytes()[..], body].concat()
}

#[cfg(test)]
mod tests {
    use super::super::{Encryption, PostgresUrl};
    use super::*;

    #[tokio::test]
    async fn only_a_client_with_the_secret_is_carried() {
        let postgres = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let url = PostgresUrl::parse("postgres://127.0.0.1?sslmode=require").unwrap();
        let Encryption::Always(tls) = url.encryption else { panic!("TLS is required") };
        let tunnel = Tunnel::new("127.0.0.1", None, postgres.local_addr().unwrap().port(), tls).unwrap();
        let (secret, mut tasks) = (tunnel.secret().to_owned(), JoinSet::new());
        let entrance = tunnel.open(&mut tasks).await.unwrap();

        let startup = |name: &str| with_length(format!("\0\x03\0\0user\0me\0application_name\0{name}\0\0").as_bytes());
        for message in
            [startup(""), startup(&"0".repeat(secret.len())), SSL_REQUEST.into(), vec![0xff; 4], startup(&secret)]
        {
            let mut client = TcpStream::connect(entrance).await.unwrap();
            client.write_all(&message).await.unwrap();
            let is_carried = tokio::select! {
                _ = postgres.accept() => true,
                _ = client.read_u8() => false,
            };
            assert_eq!(is_carried, message == startup(&secret));
        }
    }
}
