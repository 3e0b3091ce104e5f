//! Keeps away other sites' pages, and requests that should have had TLS.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::ensure;
use axum::extract::Request;
use axum::http::header::{HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderName, HeaderValue};
use millrace_engine::error::{Code, Result};
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, Any, CorsLayer};

use super::extract::header;
use super::operations::is_probe;
use crate::connections::Cleartext;

const FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");
const FETCH_DESTINATION: HeaderName = HeaderName::from_static("sec-fetch-dest");
const PREFLIGHT_LASTS: Duration = Duration::from_secs(10 * 60);

/// Another site whose pages may call, as browsers write it in `Origin`; or `*` for all.
#[derive(Clone)]
pub struct Origin(HeaderValue);

impl Origin {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let text = text.trim().trim_end_matches('/').to_ascii_lowercase();
        let is_host = |host: &str| host.parse::<Authority>().is_ok() && !host.contains(['@', '*']);
        ensure!(
            text == "*" || text.split_once("://").is_some_and(|(scheme, host)| !scheme.is_empty() && is_host(host)),
            "expected SCHEME://HOST[:PORT], as in https://app.example, or * for every site"
        );
        let usual_port = if text.starts_with("https:") { ":443" } else { ":80" };
        Ok(Self(text.strip_suffix(usual_port).unwrap_or(&text).parse()?))
    }
}

#[derive(Clone)]
pub struct Sites {
    pub allow_any_host: bool,
    pub others: Vec<Origin>,
}

impl Sites {
    fn names(&self, origin: &str) -> bool {
        self.others.iter().any(|Origin(named)| named == "*" || named == origin)
    }

    /// Answers preflights, which carry no key, and lets the named sites' pages read replies.
    pub fn cors(&self) -> Option<CorsLayer> {
        let sites = self.clone();
        let named = AllowOrigin::predicate(move |origin, _| origin.to_str().is_ok_and(|origin| sites.names(origin)));
        let cors = CorsLayer::new().allow_origin(named).expose_headers(Any).max_age(PREFLIGHT_LASTS);
        let cors = cors.allow_methods(AllowMethods::mirror_request()).allow_headers(AllowHeaders::mirror_request());
        (!self.others.is_empty()).then_some(cors)
    }
}

pub fn check(request: &Request, sites: &Sites) -> Result<()> {
    // A probe carries no key, and a container's health check does not know which host the certificate names.
    if request.extensions().get::<Cleartext>().is_some() && !is_probe(request.uri().path()) {
        return Err(Code::InvalidRequest.error("this server takes only TLS; use https://, or a secure gRPC channel"));
    }
    let headers = request.headers();
    // HTTP/2 has the host in the URI.
    let host = header(headers, HOST).or_else(|| request.uri().authority().map(Authority::as_str));

    // A site can point its own name at 127.0.0.1, and its pages are then of the same origin. The name gives it away.
    if let Some(host) = host.filter(|host| !sites.allow_any_host && !is_local(host)) {
        return Err(Code::Forbidden
            .error(format!("Host {host:?} is not local; use localhost, or set --admin-key or --allow-anonymous")));
    }
    let is_foreign = match header(headers, ORIGIN) {
        Some(origin) => {
            !sites.names(origin)
                && !origin.split_once("://").zip(host).is_some_and(|((_, site), host)| site.eq_ignore_ascii_case(host))
        }
        // Browsers send no Origin for an image or a script, nor for a link that the user follows, which is harmless.
        None => {
            matches!(header(headers, FETCH_SITE), Some("cross-site" | "same-site"))
                && header(headers, FETCH_DESTINATION) != Some("document")
        }
    };
    if is_foreign {
        return Err(
            Code::Forbidden.error("a page from another site may not call this server unless --cors-origin names it")
        );
    }
    Ok(())
}

fn is_local(host: &str) -> bool {
    let name = match host.rsplit_once(':') {
        Some((name, port)) if port.bytes().all(|byte| byte.is_ascii_digit()) => name,
        _ => host,
    };
    name.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
        || name.rsplit('.').next().is_some_and(|last| last.eq_ignore_ascii_case("localhost"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_names_are_local() {
        for host in ["localhost", "LocalHost:80", "app.localhost:1", "127.0.0.1:8000", "127.9.9.9", "[::1]", "[::1]:80"]
        {
            assert!(is_local(host), "{host}");
        }
        for host in ["", "localhost.example", "notlocalhost", "127.0.0.1.example:80", "192.0.2.1", "[2001:db8::1]:80"] {
            assert!(!is_local(host), "{host}");
        }
    }
}
