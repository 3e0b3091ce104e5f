//! What talking to a server and to a hub have in common.

use std::error::Error;
use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reqwest::redirect::Policy;
use reqwest::{Certificate, ClientBuilder, Response, Url};
use tokio_rustls::rustls::{self, CertificateError};

use crate::connections::read_pem;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// `scheme` is for a text that names none. Errors do not quote the text, which may hold a password.
pub fn parse_url(text: &str, scheme: &str) -> Result<Url> {
    // It would be taken for an IPv4 address.
    ensure!(text.trim_matches(':').parse::<u32>().is_err(), "write HOST:PORT, as in localhost:8000");
    let url = if text.contains("://") { Url::parse(text) } else { Url::parse(&format!("{scheme}://{text}")) }?;
    ensure!(matches!(url.scheme(), "http" | "https"), "it must start with http:// or https://");
    Ok(url)
}

/// Follows no redirects, since requests carry secrets. A proxy cannot reach this machine's loopback, so none is used.
pub fn builder(url: &Url) -> ClientBuilder {
    let builder = reqwest::Client::builder().redirect(Policy::none()).connect_timeout(CONNECT_TIMEOUT);
    let builder = builder.user_agent(concat!("millrace/", env!("CARGO_PKG_VERSION")));
    if is_local(url) { builder.no_proxy() } else { builder }
}

/// The authorities in the file that a flag names.
pub fn trusted_roots(flag: &str, path: &Path) -> Result<Vec<Certificate>> {
    let roots = Certificate::from_pem_bundle(&read_pem(flag, path)?).ok().filter(|all| !all.is_empty());
    roots.with_context(|| format!("{flag} {} is not a PEM certificate", path.display()))
}

pub fn is_local(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|it: IpAddr| it.is_loopback() || it.is_unspecified())
}

/// Each segment is escaped.
pub fn join<'a>(base: &Url, segments: impl IntoIterator<Item = &'a str>) -> Url {
    let mut url = base.clone();
    url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(segments);
    url
}

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// What to do about a connection that failed in its handshake.
pub fn tls_advice(error: &reqwest::Error) -> Option<&'static str> {
    let mut chain = std::iter::successors(error.source(), |&error| beneath(error));
    Some(match chain.find_map(|error| error.downcast_ref())? {
        rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature) => {
            "name the authority that signed its certificate with --tls-ca"
        }
        rustls::Error::InvalidCertificate(CertificateError::NotValidForNameContext { .. }) => {
            "use a host that its certificate names in --url"
        }
        rustls::Error::InvalidCertificate(CertificateError::Other(_)) => {
            "make its certificate again, with a subjectAltName and `-addext basicConstraints=critical,CA:FALSE`"
        }
        rustls::Error::InvalidCertificate(_) => "renew its certificate, or check this machine's clock",
        _ => "if the server has no --tls-cert, start --url with http://",
    })
}

/// An I/O error's `source` passes over the error that it wraps.
fn beneath<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a (dyn Error + 'static)> {
    match error.downcast_ref::<io::Error>() {
        Some(wrapper) => Some(wrapper.get_ref()?),
        None => error.source(),
    }
}

/// The innermost reason, since the outer ones only repeat the URL.
pub fn cause(error: &reqwest::Error) -> String {
    if error.is_timeout() {
        return "no answer in time".into();
    }
    let chain = std::iter::successors(Some(error as &dyn Error), |&error| error.source());
    chain.last().map(ToString::to_string).unwrap_or_default()
}
