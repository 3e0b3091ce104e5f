//! TLS on the public port, with a certificate that is read again when its files change.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use parking_lot::RwLock;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::client::verify_server_cert_signed_by_trust_anchor;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use tokio_rustls::rustls::server::{ClientHello, ParsedCertificate, ResolvesServerCert};
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::{CertificateError, Error, RootCertStore, ServerConfig};

use crate::wire::decode_text;

const RENEWAL_CHECK: Duration = Duration::from_secs(1);
/// Several times a bundle of all public authorities.
const MAX_PEM_BYTES: u64 = 1 << 20;

/// A file that a flag names, as UTF-8.
pub fn read_pem(flag: &str, path: &Path) -> Result<Vec<u8>> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_PEM_BYTES).read_to_end(&mut bytes)?;
        ensure!((bytes.len() as u64) < MAX_PEM_BYTES, "it is too large to be PEM");
        let advice = "it must be PEM; convert DER with `openssl x509` or `openssl pkey`";
        Ok(decode_text(&bytes).context(advice)?.into_owned().into_bytes())
    };
    read().with_context(|| format!("cannot read {flag} {}", path.display()))
}

pub struct TlsFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

type Pems = [Vec<u8>; 2];

#[derive(Debug)]
struct Served(RwLock<Arc<CertifiedKey>>);

impl ResolvesServerCert for Served {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.read().clone())
    }
}

impl TlsFiles {
    /// The files are watched for as long as the acceptor lives.
    pub fn acceptor(self) -> Result<TlsAcceptor> {
        let pems = self.read()?;
        let first = self.parse(&pems)?;
        // There is no other to serve, and its renewal may be on the way.
        if let Err(error) = check_dates(&first) {
            tracing::warn!("{error:#}, so clients will refuse it");
        }
        let served = Arc::new(Served(RwLock::new(first)));
        let watched = Arc::downgrade(&served);
        std::thread::Builder::new().name("certificate".into()).spawn(move || self.watch(pems, &watched))?;
        let config = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()));
        let mut config = config.with_safe_default_protocol_versions()?.with_no_client_auth().with_cert_resolver(served);
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Arc::new(config).into())
    }

    fn read(&self) -> Result<Pems> {
        Ok([read_pem("--tls-cert", &self.certificate)?, read_pem("--tls-key", &self.key)?])
    }

    /// Errors do not quote the files, since the two may have been swapped.
    fn parse(&self, [chain, key]: &Pems) -> Result<Arc<CertifiedKey>> {
        let (chain_file, key_file) = (self.certificate.display(), self.key.display());
        let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<Vec<_>, _>>().ok();
        let chain = chain.filter(|chain| !chain.is_empty());
        let chain = chain
            .with_context(|| format!("--tls-cert {chain_file} is not a PEM certificate; the key goes in --tls-key"))?;
        let key = PrivateKeyDer::from_pem_slice(key).ok().with_context(|| {
            format!("--tls-key {key_file} is not a PEM key with no password; `openssl pkey` removes a password")
        })?;
        CertifiedKey::from_der(chain, key, &aws_lc_rs::default_provider()).map(Arc::new).map_err(|error| match error {
            Error::InconsistentKeys(_) => {
                anyhow!("--tls-key {key_file} is not the key of the first certificate in --tls-cert {chain_file}")
            }
            Error::InvalidCertificate(_) => {
                anyhow!("--tls-cert {chain_file} is not an X.509 v3 certificate; sign it again, with a subjectAltName")
            }
            _ => anyhow!("cannot use --tls-cert {chain_file} with --tls-key {key_file}: {error}"),
        })
    }

    /// Compares contents, since Kubernetes and certbot swap links, and a copy may keep a file's time.
    fn watch(&self, mut current: Pems, served: &Weak<Served>) {
        let mut last_fault = None;
        while let Some(served) = served.upgrade() {
            let mut renew = || {
                let pems = self.read()?;
                if pems != current {
                    let renewed = self.parse(&pems)?;
                    check_dates(&renewed)?;
                    (*served.0.write(), current) = (renewed, pems);
                    tracing::info!("serving a renewed certificate");
                }
                anyhow::Ok(())
            };
            let fault = renew().err().map(|error| format!("{error:#}"));
            if let Some(error) = fault.as_ref().filter(|_| fault != last_fault) {
                tracing::warn!(error, "keeping the old certificate");
            }
            last_fault = fault;
            std::thread::sleep(RENEWAL_CHECK);
        }
    }
}

/// Dates are checked before the issuer is looked for, so this needs no authority.
fn check_dates(key: &CertifiedKey) -> Result<()> {
    let (leaf, nobody) = (ParsedCertificate::try_from(key.end_entity_cert()?)?, RootCertStore::empty());
    match verify_server_cert_signed_by_trust_anchor(&leaf, &nobody, &[], UnixTime::now(), &[]) {
        Err(Error::InvalidCertificate(CertificateError::Expired | CertificateError::ExpiredContext { .. })) => {
            bail!("--tls-cert has expired")
        }
        Err(Error::InvalidCertificate(CertificateError::NotValidYetContext { .. })) => {
            bail!("--tls-cert is not valid yet")
        }
        _ => Ok(()),
    }
}
