//! What libpq's parameters ask of TLS, and a client that keeps to it.

use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::{self, CryptoProvider};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::version::{TLS12, TLS13};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

use super::parameters::Parameters;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Mode {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

impl Mode {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(match text.to_ascii_lowercase().as_str() {
            "disable" => Self::Disable,
            "allow" | "prefer" => Self::Prefer,
            "require" => Self::Require,
            "verify-ca" => Self::VerifyCa,
            "verify-full" => Self::VerifyFull,
            _ => {
                return Err(format!(
                    "sslmode is {text:?}, not disable, allow, prefer, require, verify-ca or verify-full"
                ));
            }
        })
    }
}

#[derive(Clone)]
pub(super) enum Encryption {
    Never,
    IfOffered,
    Always(Tls),
}

#[derive(Clone)]
enum Trust {
    Anyone,
    System,
    Authority(String),
}

/// Its files are read at each connection, so that renewed ones are used.
#[derive(Clone)]
pub(super) struct Tls {
    trust: Trust,
    checks_name: bool,
    revocations: Option<String>,
    /// The client's certificate and its key.
    identity: Option<(String, String)>,
    versions: Vec<&'static rustls::SupportedProtocolVersion>,
    sends_name: bool,
}

impl Encryption {
    pub fn choose(parameters: &Parameters, home: Option<&Path>) -> Result<Self, String> {
        // Of several, the strictest counts.
        let modes: Vec<_> = parameters.all("sslmode").map(Mode::parse).collect::<Result<_, _>>()?;
        let mode = modes.into_iter().max().unwrap_or(Mode::Prefer);
        // Any server that takes a direct handshake takes the usual one too.
        let is_direct = match parameters.get("sslnegotiation") {
            None | Some("postgres") => false,
            Some("direct") => true,
            Some(other) => return Err(format!("sslnegotiation is {other:?}, not postgres or direct")),
        };
        let [authority, revocations] = ["sslrootcert", "sslcrl"].map(|name| parameters.get(name).map(String::from));
        match mode {
            Mode::Disable if is_direct || authority.as_deref() == Some("system") => {
                return Err("sslmode=disable contradicts sslnegotiation=direct and sslrootcert=system".into());
            }
            Mode::Disable => return Ok(Self::Never),
            // Naming an authority asks for TLS: a check that the server could decline would be none.
            Mode::Prefer if !is_direct && authority.is_none() && revocations.is_none() => return Ok(Self::IfOffered),
            _ => {}
        }

        let in_home = |name: &str| {
            let path = home?.join(".postgresql").join(name);
            path.exists().then(|| path.to_string_lossy().into_owned())
        };
        let trust = match authority.or_else(|| in_home("root.crt")) {
            Some(authority) if authority != "system" => Trust::Authority(authority),
            None if mode < Mode::VerifyCa => Trust::Anyone,
            _ => Trust::System,
        };
        let revocations = match trust {
            Trust::Anyone if revocations.is_some() => return Err("sslcrl needs the authority, in sslrootcert".into()),
            Trust::Anyone => None,
            _ => revocations.or_else(|| in_home("root.crl")),
        };
        let identity = match (parameters.get("sslcert"), parameters.get("sslkey")) {
            (Some(certificate), Some(key)) => Some((certificate.into(), key.into())),
            (None, None) => None,
            _ => return Err("sslcert and sslkey must be given together".into()),
        };
        Ok(Self::Always(Tls {
            // A public authority signs for anyone, so without the name its word says nothing.
            checks_name: mode == Mode::VerifyFull || matches!(trust, Trust::System),
            trust,
            revocations,
            identity,
            versions: versions(parameters)?,
            sends_name: parameters.get("sslsni").is_none_or(|it| it.starts_with('1')),
        }))
    }
}

fn versions(parameters: &Parameters) -> Result<Vec<&'static rustls::SupportedProtocolVersion>, String> {
    let minor = |name: &str, default: usize| {
        let Some(text) = parameters.get(name) else { return Ok(default) };
        let minor = ["TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"].iter().position(|it| it.eq_ignore_ascii_case(text));
        minor.ok_or_else(|| format!("{name} is {text:?}, not a version such as TLSv1.3"))
    };
    let allowed = minor("ssl_min_protocol_version", 2)?..=minor("ssl_max_protocol_version", 3)?;
    let versions: Vec<_> =
        [(3, &TLS13), (2, &TLS12)].into_iter().filter(|it| allowed.contains(&it.0)).map(|it| it.1).collect();
    if versions.is_empty() {
        return Err("ssl_min_protocol_version and ssl_max_protocol_version allow neither TLSv1.2 nor TLSv1.3".into());
    }
    Ok(versions)
}

pub(super) fn is_pem(text: &str) -> bool {
    text.trim_start().starts_with("-----BEGIN")
}

/// At least one, from a file's name or from PEM text.
fn read<T: PemObject>(parameter: &str, source: &str) -> Result<Vec<T>, String> {
    let (shown, objects) = if is_pem(source) {
        ("text", T::pem_slice_iter(source.as_bytes()).collect())
    } else {
        (source, T::pem_file_iter(source).and_then(|objects| objects.collect::<Result<Vec<T>, _>>()))
    };
    match objects {
        Ok(objects) if objects.is_empty() => Err(format!("{parameter} {shown:?} holds none, as unencrypted PEM")),
        objects => objects.map_err(|error| format!("cannot read {parameter} {shown:?}: {error}")),
    }
}

impl Tls {
    /// This reads files.
    pub fn client(&self) -> Result<ClientConfig, String> {
        let provider = Arc::new(crypto::aws_lc_rs::default_provider());
        let verifier = Arc::new(self.verifier(&provider)?);
        let builder = ClientConfig::builder_with_provider(provider).with_protocol_versions(&self.versions);
        let builder =
            builder.map_err(|error| error.to_string())?.dangerous().with_custom_certificate_verifier(verifier);
        let mut client = match &self.identity {
            None => builder.with_no_client_auth(),
            Some((certificate, key)) => builder
                .with_client_auth_cert(read("sslcert", certificate)?, read::<PrivateKeyDer>("sslkey", key)?.remove(0))
                .map_err(|error| format!("sslcert and sslkey: {error}"))?,
        };
        client.enable_sni = self.sends_name;
        Ok(client)
    }

    fn verifier(&self, provider: &Arc<CryptoProvider>) -> Result<Verifier, String> {
        let (provider, checks_name) = (provider.clone(), self.checks_name);
        let authorities = match &self.trust {
            Trust::Anyone => return Ok(Verifier { provider, chain: None, authorities: Vec::new(), checks_name }),
            Trust::System => rustls_native_certs::load_native_certs().certs,
            Trust::Authority(source) => read("sslrootcert", source)?,
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(authorities.iter().cloned());
        if roots.is_empty() {
            return Err("there is no authority to check its certificate by; name one in sslrootcert".into());
        }
        let revocations = self.revocations.as_ref().map(|source| read("sslcrl", source)).transpose()?;
        let chain = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone())
            .with_crls(revocations.unwrap_or_default())
            .enforce_revocation_expiration()
            .build()
            .map_err(|error| format!("sslcrl: {error}"))?;
        Ok(Verifier { provider, chain: Some(chain), authorities, checks_name })
    }
}

#[derive(Debug)]
struct Verifier {
    provider: Arc<CryptoProvider>,
    chain: Option<Arc<WebPkiServerVerifier>>,
    authorities: Vec<CertificateDer<'static>>,
    checks_name: bool,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(chain) = &self.chain else { return Ok(ServerCertVerified::assertion()) };
        match chain.verify_server_cert(certificate, intermediates, name, ocsp, now) {
            // The name is checked last, so the chain is sound.
            Ok(_) | Err(rustls::Error::InvalidCertificate(CertificateError::NotValidForNameContext { .. })) => {}
            // A self-signed certificate that is itself the authority. Its dates were checked before this.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(error)))
                if matches!(error.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
                    && self.authorities.iter().any(|authority| authority[..] == certificate[..]) => {}
            Err(error) => return Err(error),
        }
        if self.checks_name {
            verify_server_name(&ParsedCertificate::try_from(certificate)?, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signed, &self.provider.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signed, &self.provider.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
