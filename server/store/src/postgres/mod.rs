//! Reaching Postgres as its URL says.

mod parameters;
mod tls;
pub(crate) mod tunnel;

use std::fmt;
use std::net::IpAddr;

use percent_encoding::percent_decode_str;
use sqlx::ConnectOptions;
use sqlx::postgres::PgConnectOptions;
use tokio::task::JoinSet;
use url::Url;

use self::parameters::Parameters;
use self::tls::{Encryption, Tls};
use self::tunnel::Tunnel;
use crate::{Error, Result};

/// It displays without any password.
#[derive(Clone)]
pub struct PostgresUrl {
    /// With only the parameters that sqlx knows.
    url: Url,
    address: Option<IpAddr>,
    encryption: Encryption,
}

impl PostgresUrl {
    /// No message quotes the URL, which may hold a password.
    pub(crate) fn parse(url: &str) -> Result<Self, String> {
        let invalid = |why: &dyn fmt::Display| format!("{why}; expected postgres://USER:PASSWORD@HOST:PORT/DATABASE");
        let mut url = Url::parse(url).map_err(|error| invalid(&error))?;
        if !matches!(url.scheme(), "postgres" | "postgresql") || url.cannot_be_a_base() {
            return Err(invalid(&"not a Postgres URL"));
        }
        if url.path().contains('@') || url.fragment().is_some() || url.query_pairs().any(|it| it.0.contains('@')) {
            return Err(invalid(&"a password's / ? # and @ must be percent-encoded"));
        }
        let parameters = Parameters::read(&url, |name| Some(std::env::var_os(name)?.to_string_lossy().into()))?;
        let encryption = Encryption::choose(&parameters, std::env::home_dir().as_deref())?;
        let address = parameters.get("hostaddr").map(str::parse).transpose();
        let address = address.map_err(|_| "hostaddr must be one IP address")?;
        // A statement that has a name would outlive its transaction, in a session that a pooler lends to others.
        url.query_pairs_mut().clear().extend_pairs(parameters.for_sqlx()).append_pair("statement-cache-capacity", "0");
        Ok(Self { url, address, encryption })
    }

    /// Where TLS is required, this leads to a tunnel that runs in `tasks`.
    pub(crate) async fn for_sqlx(&self, tasks: &mut JoinSet<()>) -> Result<Url> {
        let mut url = self.url.clone();
        let mode = match &self.encryption {
            Encryption::Never => "disable",
            Encryption::IfOffered => "prefer",
            Encryption::Always(tls) => return self.through_tunnel(tls, tasks).await,
        };
        url.query_pairs_mut().append_pair("sslmode", mode);
        Ok(url)
    }

    async fn through_tunnel(&self, tls: &Tls, tasks: &mut JoinSet<()>) -> Result<Url> {
        let options = PgConnectOptions::from_url(&self.url)?;
        if options.get_socket().is_some() || options.get_host().starts_with('/') {
            let why = "TLS is asked for, but Postgres has none on a Unix socket; name a host, or set sslmode=disable";
            return Err(Error::Location(why.into()));
        }
        let host = options.get_host().trim_matches(['[', ']']);
        let tunnel = Tunnel::new(host, self.address, options.get_port(), tls.clone())?;
        let name = format!("{}{}", tunnel.secret(), options.get_application_name().unwrap_or_default());
        let entrance = tunnel.open(tasks).await?;

        let mut url = self.url.clone();
        url.query_pairs_mut()
            .append_pair("sslmode", "disable")
            .append_pair("hostaddr", &entrance.ip().to_string())
            .append_pair("port", &entrance.port().to_string())
            .append_pair("application_name", &name);
        // One from a password file is filed under the real port. sqlx gives it only in a URL, whose names it does not escape.
        if let Some(password) = options.username("any").host("any").to_url_lossy().password() {
            url.query_pairs_mut().append_pair("password", &percent_decode_str(password).decode_utf8_lossy());
        }
        Ok(url)
    }
}

impl fmt::Display for PostgresUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = self.url.host_str().unwrap_or("localhost");
        write!(f, "{host}:{}{}", self.url.port().unwrap_or(5432), self.url.path())
    }
}
