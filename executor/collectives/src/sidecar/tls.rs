//! Mutual TLS between sidecars.

use std::io;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};

const LINK_PROTOCOL: &[u8] = b"millrace-link";

pub struct Tls {
    acceptor: TlsAcceptor,
    connector: TlsConnector,
    grpc: ClientTlsConfig,
}

impl Tls {
    /// All are PEM. The certificate must be for the advertised host, and serve both as a server's and a client's.
    pub fn new(certificate: &[u8], key: &[u8], authority: &[u8]) -> Result<Self, String> {
        let chain = certificates(certificate, "the certificate")?;
        let private =
            PrivateKeyDer::from_pem_slice(key).map_err(|error| format!("the key is not a PEM key: {error}"))?;
        let mut roots = RootCertStore::empty();
        for root in certificates(authority, "the authority")? {
            roots.add(root).map_err(|error| format!("the authority: {error}"))?;
        }
        let (roots, provider) = (Arc::new(roots), Arc::new(aws_lc_rs::default_provider()));
        let unusable = |error| format!("the certificate and key cannot be used together: {error}");
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone())
            .build()
            .map_err(|error| error.to_string())?;
        let server = ServerConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions();
        let server = server.map_err(unusable)?.with_client_cert_verifier(verifier);
        let mut server = server.with_single_cert(chain.clone(), private.clone_key()).map_err(unusable)?;
        server.alpn_protocols = vec![b"h2".into(), LINK_PROTOCOL.into()];
        let client = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let client = client.map_err(unusable)?.with_root_certificates(roots);
        let mut client = client.with_client_auth_cert(chain, private).map_err(unusable)?;
        client.alpn_protocols = vec![LINK_PROTOCOL.into()];
        let grpc = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(authority));
        let grpc = grpc.identity(Identity::from_pem(certificate, key));
        Ok(Self { acceptor: Arc::new(server).into(), connector: Arc::new(client).into(), grpc })
    }

    pub(super) async fn accept(&self, stream: TcpStream) -> io::Result<server::TlsStream<TcpStream>> {
        self.acceptor.accept(stream).await
    }

    /// For a link.
    pub(super) async fn connect(&self, stream: TcpStream, address: &str) -> io::Result<client::TlsStream<TcpStream>> {
        let name = ServerName::try_from(host(address).to_owned()).map_err(io::Error::other)?;
        self.connector.connect(name, stream).await
    }

    pub(super) fn secure(&self, endpoint: Endpoint, address: &str) -> Result<Endpoint, tonic::transport::Error> {
        let patience = endpoint.get_connect_timeout().unwrap_or(crate::PATIENCE);
        endpoint.tls_config(self.grpc.clone().domain_name(host(address)).timeout(patience))
    }
}

pub(super) fn is_link(stream: &server::TlsStream<TcpStream>) -> bool {
    stream.get_ref().1.alpn_protocol() == Some(LINK_PROTOCOL)
}

fn host(address: &str) -> &str {
    address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']'])
}

fn certificates(pem: &[u8], what: &str) -> Result<Vec<CertificateDer<'static>>, String> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    found.ok().filter(|found| !found.is_empty()).ok_or_else(|| format!("{what} is not a PEM certificate"))
}
