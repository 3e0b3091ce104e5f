//! Asks the hub for a file, and tells its answers from those of whatever stands between.

use std::fmt;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use reqwest::header::{ACCEPT_ENCODING, AUTHORIZATION, HeaderValue, RANGE};
use reqwest::{Method, Response, StatusCode, Url};

use super::{HubFile, settings};
use crate::cli::client::http::{self, cause, header};
use crate::cli::sources::hub_cache::is_hash;

const MAX_REDIRECTS: usize = 10;

/// The hub gave no verdict, so an earlier download may stand in.
#[derive(Debug)]
pub struct Outage {
    why: String,
    /// Asking again soon may help.
    pub is_passing: bool,
    pub retry_after: Option<Duration>,
}

impl Outage {
    pub fn passing(why: String) -> Self {
        Self { why, is_passing: true, retry_after: None }
    }

    pub fn lasting(why: String) -> Self {
        Self { why, is_passing: false, retry_after: None }
    }
}

impl fmt::Display for Outage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.why)?;
        self.retry_after.map_or(Ok(()), |wait| write!(f, ", and asks for a wait of {} s", wait.as_secs()))
    }
}

impl std::error::Error for Outage {}

/// The hub says that the repository lacks a file.
#[derive(Debug)]
pub struct NoSuchFile {
    message: String,
    pub file: String,
    /// The one that lacks it, if the hub says.
    pub commit: Option<String>,
}

impl fmt::Display for NoSuchFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for NoSuchFile {}

/// A file whose body is yet to be read, and what the hub itself said of it.
pub struct Offer {
    pub response: Response,
    /// Where in the file the body starts.
    pub start: u64,
    pub commit: Option<String>,
    pub hash: Option<String>,
    pub size: Option<u64>,
}

impl Offer {
    /// Equal in two offers only if they are of the same bytes.
    pub fn identity(&self) -> Option<String> {
        let strong_tag = || header(&self.response, "etag").filter(|tag| tag.starts_with('"')).map(String::from);
        self.hash.clone().or_else(strong_tag)
    }
}

pub struct Endpoint<'a> {
    wanted: &'a HubFile,
    client: reqwest::Client,
    url: Url,
    authorization: Option<HeaderValue>,
}

impl<'a> Endpoint<'a> {
    pub fn new(wanted: &'a HubFile) -> Result<Self> {
        let url = settings::endpoint()?;
        let bearer = settings::token()?.map(|token| HeaderValue::try_from(format!("Bearer {token}")));
        let mut authorization = bearer.transpose().context("HF_TOKEN has a control character")?;
        authorization.iter_mut().for_each(|value| value.set_sensitive(true));
        let client = http::builder(&url).read_timeout(settings::longest_stall()?).build();
        let client = client.map_err(|error| Outage::lasting(format!("cannot use TLS: {}", cause(&error))))?;
        Ok(Self { wanted, client, url, authorization })
    }

    /// The file from `start`, or else whole.
    pub async fn offer(&self, file: &str, start: u64) -> Result<Offer> {
        let mut offer = self.ask(Method::GET, file, start).await?;
        // Some mirrors describe a file only in their answer to HEAD, and some do not answer that.
        if offer.commit.is_none()
            && let Ok(described) = self.ask(Method::HEAD, file, 0).await
        {
            (offer.commit, offer.hash) = (described.commit, offer.hash.or(described.hash));
        }
        // A plain web server's tag may only happen to be as long as Git's hash.
        offer.hash = offer.hash.filter(|hash| hash.len() == 64 || offer.commit.is_some());
        Ok(offer)
    }

    /// Follows redirects itself, so that the token goes to the endpoint and nowhere else.
    async fn ask(&self, method: Method, file: &str, mut start: u64) -> Result<Offer> {
        let HubFile { repository, revision, .. } = self.wanted;
        let path = repository.split('/').chain(["resolve", revision]).chain(file.split('/'));
        let mut url = http::join(&self.url, path);
        let (mut commit, mut hash, mut size, mut is_hub) = (None, None, None, true);
        for _ in 0..MAX_REDIRECTS {
            // Once another host has chosen the address, even the hub's own gets no token.
            is_hub &= is_same_server(&self.url, &url);
            let host = url.origin().ascii_serialization();
            let mut request = self.client.request(method.clone(), url.clone()).header(ACCEPT_ENCODING, "identity");
            if let Some(authorization) = self.authorization.as_ref().filter(|_| is_hub) {
                request = request.header(AUTHORIZATION, authorization);
            }
            if start > 0 {
                request = request.header(RANGE, format!("bytes={start}-"));
            }
            let unreachable = |error| Outage::passing(format!("cannot reach {host}: {}", cause(&error)));
            let response = request.send().await.map_err(unreachable)?;
            let status = response.status();
            if is_hub {
                let hash_in =
                    |name| header(&response, name).map(|it| it.trim_start_matches("W/").trim_matches('"').to_owned());
                let own_tag = hash_in("etag").filter(|_| status.is_success());
                commit = commit.or(hash_in("x-repo-commit").filter(|it| is_hash(it)));
                hash = hash.or(hash_in("x-linked-etag").or(own_tag).filter(|it| is_hash(it)));
                size = size.or(header(&response, "x-linked-size").and_then(|size| size.parse().ok()));
            }
            if let Some(location) = header(&response, "location").filter(|_| status.is_redirection()) {
                url = url.join(location).map_err(|_| Outage::lasting(format!("{host} sent a bad redirect")))?;
                continue;
            }
            let (start, sent_size) = match (status, content_range(&response)) {
                (StatusCode::OK, _) => (0, response.content_length().filter(|_| method == Method::GET)),
                (StatusCode::PARTIAL_CONTENT, Some((first, total))) if first == start => (start, total),
                (StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE, _) if start > 0 => {
                    start = 0;
                    continue;
                }
                _ => return Err(self.refusal(&host, is_hub, file, commit, response).await),
            };
            if let Some((said, sent)) = size.zip(sent_size) {
                let other = format!("{host} sent {sent} bytes for {file}, which has {said}; is a proxy in the way?");
                ensure!(said == sent, Outage::lasting(other));
            }
            return Ok(Offer { response, start, commit, hash, size: size.or(sent_size) });
        }
        Err(Outage::lasting(format!("{file} was redirected more than {MAX_REDIRECTS} times")).into())
    }

    async fn refusal(
        &self,
        host: &str,
        is_hub: bool,
        file: &str,
        commit: Option<String>,
        mut response: Response,
    ) -> anyhow::Error {
        let (HubFile { repository, revision, .. }, status) = (self.wanted, response.status());
        let answered = format!("{host} answered {status}");
        if matches!(status.as_u16(), 408 | 429 | 500 | 502..=504) {
            return Outage { retry_after: retry_after(&response), ..Outage::passing(answered) }.into();
        }
        let access = match &self.authorization {
            Some(_) => "HF_TOKEN gives no access to it",
            None if settings::withholds_token() => "it needs the token that HF_HUB_DISABLE_IMPLICIT_TOKEN withholds",
            None => "it needs HF_TOKEN",
        };
        let mut lacks_file = false;
        let why = match (status.as_u16(), header(&response, "x-error-code")) {
            _ if !is_hub => return Outage::lasting(answered).into(),
            (_, Some("RevisionNotFound")) => format!("{repository} has no revision {revision}"),
            (_, Some("GatedRepo")) => format!("{repository} is gated; its terms are not accepted, or {access}"),
            (401 | 403, _) | (_, Some("RepoNotFound")) => format!("{repository} does not exist, or {access}"),
            (404, _) => {
                lacks_file = true;
                format!("{repository} has no file {file} at {revision}")
            }
            _ => return Outage::lasting(answered).into(),
        };
        let is_signed = ["x-error-code", "x-error-message"].iter().any(|name| header(&response, name).is_some());
        let is_html = header(&response, "content-type").is_some_and(|kind| kind.starts_with("text/html"));
        if !is_signed && (is_html || response.chunk().await.ok().flatten().is_some_and(|head| is_page(&head))) {
            return Outage::lasting(format!("{answered} with a web page: a proxy is in the way, or {why}")).into();
        }
        let message = format!("{answered}: {why}");
        if lacks_file { NoSuchFile { message, file: file.into(), commit }.into() } else { anyhow!(message) }
    }
}

/// A redirect may add TLS, but not drop it.
fn is_same_server(endpoint: &Url, url: &Url) -> bool {
    (url.host(), url.port()) == (endpoint.host(), endpoint.port())
        && [endpoint.scheme(), "https"].contains(&url.scheme())
}

/// Whether a body that starts so is a web page.
pub fn is_page(head: &[u8]) -> bool {
    let head = encoding_rs::UTF_8.decode(head).0.trim_start().to_lowercase();
    head.starts_with('<')
        && ["<!doctype", "<html", "<head", "<body", "<meta", "<?xml"].iter().any(|it| head.contains(it))
}

/// The first byte's place, and the whole file's size.
fn content_range(response: &Response) -> Option<(u64, Option<u64>)> {
    let (range, total) = header(response, "content-range")?.strip_prefix("bytes ")?.split_once('/')?;
    Some((range.split_once('-')?.0.parse().ok()?, total.parse().ok()))
}

/// In seconds, or as a date.
fn retry_after(response: &Response) -> Option<Duration> {
    let text = header(response, "retry-after")?;
    let until_date = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().ok().map(Duration::from_secs).or_else(until_date)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_follows_a_redirect_only_to_the_same_server() {
        for (endpoint, url, follows) in [
            ("https://hub.example", "https://hub.example:443/moved", true),
            ("http://hub.example", "https://hub.example", true),
            ("https://hub.example", "http://hub.example", false),
            ("https://hub.example:8443", "http://hub.example:8443", false),
            ("https://hub.example", "https://hub.example:8443", false),
            ("https://hub.example", "https://cdn.hub.example", false),
        ] {
            assert_eq!(is_same_server(&endpoint.parse().unwrap(), &url.parse().unwrap()), follows, "{endpoint} {url}");
        }
    }
}
