//! libpq's connection parameters, from a URL and the `PG*` variables. sqlx would skip those that it does not know.

use url::Url;

enum Use {
    /// Passed on, for sqlx to act on.
    Sqlx,
    /// Read by [`super::tls`].
    Tls,
    /// It neither protects the connection nor says where that goes.
    Ignored,
    /// A safeguard that this client lacks: the values that do not ask for it, and what to do instead.
    Unsupported(&'static [&'static str], &'static str),
}

const VERIFY: &str = "have the server's certificate checked instead, with sslmode=verify-full";

/// Each with its variable, if that is read here.
const KNOWN: &[(&str, Option<&str>, Use)] = &[
    ("application_name", None, Use::Sqlx),
    ("dbname", None, Use::Sqlx),
    ("host", None, Use::Sqlx),
    ("hostaddr", Some("PGHOSTADDR"), Use::Sqlx),
    ("options", None, Use::Sqlx),
    ("password", None, Use::Sqlx),
    ("port", None, Use::Sqlx),
    ("sslcert", Some("PGSSLCERT"), Use::Sqlx),
    ("sslkey", Some("PGSSLKEY"), Use::Sqlx),
    ("user", None, Use::Sqlx),
    ("ssl_max_protocol_version", Some("PGSSLMAXPROTOCOLVERSION"), Use::Tls),
    ("ssl_min_protocol_version", Some("PGSSLMINPROTOCOLVERSION"), Use::Tls),
    ("sslcrl", Some("PGSSLCRL"), Use::Tls),
    ("sslmode", Some("PGSSLMODE"), Use::Tls),
    ("sslnegotiation", Some("PGSSLNEGOTIATION"), Use::Tls),
    ("sslrootcert", Some("PGSSLROOTCERT"), Use::Tls),
    ("sslsni", Some("PGSSLSNI"), Use::Tls),
    ("channel_binding", Some("PGCHANNELBINDING"), Use::Unsupported(&["disable", "prefer"], VERIFY)),
    ("gssencmode", Some("PGGSSENCMODE"), Use::Unsupported(&["disable", "prefer"], VERIFY)),
    ("passfile", None, Use::Unsupported(&[], "name the file in PGPASSFILE")),
    ("require_auth", Some("PGREQUIREAUTH"), Use::Unsupported(&[], VERIFY)),
    ("requirepeer", Some("PGREQUIREPEER"), Use::Unsupported(&[], VERIFY)),
    ("service", Some("PGSERVICE"), Use::Unsupported(&[], "put the service's parameters in the URL")),
    ("sslcertmode", Some("PGSSLCERTMODE"), Use::Unsupported(&["allow"], "a certificate is sent if sslcert names one")),
    ("sslcrldir", Some("PGSSLCRLDIR"), Use::Unsupported(&[], "put the lists in one file, and name that in sslcrl")),
    ("client_encoding", None, Use::Ignored),
    ("connect_timeout", None, Use::Ignored),
    ("fallback_application_name", None, Use::Ignored),
    ("gssdelegation", None, Use::Ignored),
    ("gsslib", None, Use::Ignored),
    ("keepalives", None, Use::Ignored),
    ("keepalives_count", None, Use::Ignored),
    ("keepalives_idle", None, Use::Ignored),
    ("keepalives_interval", None, Use::Ignored),
    ("krbsrvname", None, Use::Ignored),
    ("load_balance_hosts", None, Use::Ignored),
    ("sslcompression", None, Use::Ignored),
    ("sslpassword", None, Use::Ignored),
    ("target_session_attrs", None, Use::Ignored),
    ("tcp_user_timeout", None, Use::Ignored),
];

/// In the order given, under libpq's present names. None is empty.
pub(super) struct Parameters(Vec<(String, String)>);

impl Parameters {
    pub fn read(url: &Url, variable: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let mut parameters = Self(Vec::new());
        for (name, value) in url.query_pairs() {
            let (name, value) = respell(&name, &value)?;
            parameters.add(name, value, name)?;
        }
        for (name, source) in KNOWN.iter().filter_map(|(name, source, _)| Some((*name, (*source)?))) {
            if let (None, Some(value)) = (parameters.get(name), variable(source)) {
                parameters.add(name, &value, source)?;
            }
        }
        if parameters.get("sslmode").is_none() && variable("PGREQUIRESSL").is_some_and(|it| it.starts_with('1')) {
            parameters.add("sslmode", "require", "PGREQUIRESSL")?;
        }
        Ok(parameters)
    }

    fn add(&mut self, name: &str, value: &str, source: &str) -> Result<(), String> {
        match use_of(name).ok_or_else(|| unknown(name))? {
            _ if value.is_empty() => {}
            Use::Unsupported(harmless, advice) if !harmless.contains(&value) => {
                return Err(format!("{source}={value:?} is not supported; {advice}"));
            }
            _ => self.0.push((name.into(), value.into())),
        }
        Ok(())
    }

    pub fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |it| it.0 == name).map(|it| it.1.as_str())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().rfind(|it| it.0 == name).map(|it| it.1.as_str())
    }

    pub fn for_sqlx(&self) -> impl Iterator<Item = &(String, String)> {
        // sqlx reads the variables itself, and takes PEM text there but not in a URL.
        self.0.iter().filter(|(name, value)| matches!(use_of(name), Some(Use::Sqlx)) && !super::tls::is_pem(value))
    }
}

fn use_of(name: &str) -> Option<&'static Use> {
    // sqlx's `options[SETTING]=VALUE`.
    let name = if name.starts_with("options[") && name.ends_with(']') { "options" } else { name };
    KNOWN.iter().find(|it| it.0 == name).map(|it| &it.2)
}

/// libpq's older spellings, and sqlx's own.
fn respell<'a>(name: &'a str, value: &'a str) -> Result<(&'a str, &'a str), String> {
    Ok(match (name, value) {
        ("ssl", "true") | ("requiressl", "1") => ("sslmode", "require"),
        ("requiressl", "0") => ("sslmode", "prefer"),
        ("ssl" | "requiressl", _) => return Err(format!("{name}={value:?} is not valid; use sslmode")),
        ("ssl-mode", _) => ("sslmode", value),
        ("ssl-ca" | "ssl-root-cert", _) => ("sslrootcert", value),
        ("ssl-cert", _) => ("sslcert", value),
        ("ssl-key", _) => ("sslkey", value),
        _ => (name, value),
    })
}

fn unknown(name: &str) -> String {
    let letters = |name: &str| name.to_ascii_lowercase().replace(['_', '-'], "");
    match KNOWN.iter().find(|it| letters(it.0) == letters(name)) {
        Some((meant, ..)) => format!("there is no parameter {name:?}; write {meant}"),
        None => format!("there is no parameter {name:?}"),
    }
}
