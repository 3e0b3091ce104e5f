//! Mutual TLS between sidecars, and TLS from a server to its own.

use std::io;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio_rustls::rustls::client::WantsClientCert;
use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{ClientConfig, ConfigBuilder, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector, server};
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

use crate::relay::Hop;

const LINK_PROTOCOL: &[u8] = b"millrace-link";

/// A sidecar's.
pub struct Tls {
    acceptor: TlsAcceptor,
    pub(crate) client: ClientTls,
}

/// For connections to a sidecar.
#[derive(Clone)]
pub struct ClientTls {
    connector: TlsConnector,
    grpc: ClientTlsConfig,
}

impl Tls {
    /// All are PEM. The certificate must be for the advertised host, and serve both as a server's and a client's.
    pub fn new(certificate: &[u8], key: &[u8], authority: &[u8]) -> Result<Self, String> {
        let chain = certificates(certificate, "the certificate")?;
        let private =
            PrivateKeyDer::from_pem_slice(key).map_err(|error| format!("the key is not a PEM key: {error}"))?;
        let (roots, unusable) =
            (roots(authority)?, |error| format!("the certificate and key cannot be used together: {error}"));
        // A server has the secret and no certificate. Without one, a connection may do no more than a plain one.
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots.clone(), provider()).allow_unauthenticated().build();
        let server =
            ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions().map_err(unusable)?;
        let server = server.with_client_cert_verifier(verifier.map_err(|error| error.to_string())?);
        let mut server = server.with_single_cert(chain.clone(), private.clone_key()).map_err(unusable)?;
        server.alpn_protocols = vec![b"h2".into(), LINK_PROTOCOL.into()];
        let client = client_trusting(roots)?.with_client_auth_cert(chain, private);
        let grpc = ClientTlsConfig::new().identity(Identity::from_pem(certificate, key));
        let client = ClientTls::of(client.map_err(unusable)?, grpc, authority);
        Ok(Self { acceptor: Arc::new(server).into(), client })
    }

    pub(crate) async fn accept(&self, stream: TcpStream) -> io::Result<server::TlsStream<TcpStream>> {
        self.acceptor.accept(stream).await
    }
}

impl ClientTls {
    /// A server's, from the PEM certificate of the authority that signed its sidecar's.
    pub fn trusting(authority: &[u8]) -> Result<Self, String> {
        let client = client_trusting(roots(authority)?)?.with_no_client_auth();
        Ok(Self::of(client, ClientTlsConfig::new(), authority))
    }

    fn of(mut links: ClientConfig, grpc: ClientTlsConfig, authority: &[u8]) -> Self {
        links.alpn_protocols = vec![LINK_PROTOCOL.into()];
        Self { connector: Arc::new(links).into(), grpc: grpc.ca_certificate(Certificate::from_pem(authority)) }
    }

    /// For a link.
    pub(crate) async fn connect(&self, stream: TcpStream, address: &str) -> io::Result<Hop> {
        let name = ServerName::try_from(host(address).to_owned()).map_err(io::Error::other)?;
        Ok(Hop::Secure(Box::new(self.connector.connect(name, stream).await?.into())))
    }

    pub(crate) fn for_grpc(&self, address: &str) -> ClientTlsConfig {
        self.grpc.clone().domain_name(host(address))
    }
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

fn client_trusting(roots: Arc<RootCertStore>) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>, String> {
    let client = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    Ok(client.map_err(|error| error.to_string())?.with_root_certificates(roots))
}

fn roots(authority: &[u8]) -> Result<Arc<RootCertStore>, String> {
    let mut roots = RootCertStore::empty();
    for root in certificates(authority, "the authority")? {
        roots.add(root).map_err(|error| format!("the authority: {error}"))?;
    }
    Ok(Arc::new(roots))
}

pub fn is_link(stream: &server::TlsStream<TcpStream>) -> bool {
    stream.get_ref().1.alpn_protocol() == Some(LINK_PROTOCOL)
}

fn host(address: &str) -> &str {
    address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']'])
}

fn certificates(pem: &[u8], what: &str) -> Result<Vec<CertificateDer<'static>>, String> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    found.ok().filter(|found| !found.is_empty()).ok_or_else(|| format!("{what} is not a PEM certificate"))
}
