//! A URL or variable that asks for TLS gets it, checked as it says, or no connection.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::harness::programs::Dense;
use crate::harness::{Postgres, SECRET, Server, eventually, millrace, refusal, say_skipped, store_check};

/// Each case is a URL's query and then any variables, and either words of its refusal or nothing.
#[track_caller]
fn expect(folder: &TempDir, url: &str, cases: &[(&str, &str)]) {
    for (case, naming) in cases {
        let (mut words, mut command) = (case.split(' '), millrace());
        command.current_dir(folder).env("MILLRACE_DATABASE_URL", format!("{url}?{}", words.next().unwrap()));
        command.env("HOME", folder.path()).envs(words.map(|word| word.split_once('=').unwrap()));
        match store_check(&mut command) {
            Ok(()) => assert!(naming.is_empty(), "{case} connected"),
            Err(said) => assert!(!naming.is_empty() && said.contains(naming), "{case}: {said}"),
        }
    }
}

#[test]
fn no_spelling_that_asks_for_tls_connects_without_it() {
    let Some(postgres) = Postgres::start() else { return };
    let Ok(folder) = certificates() else { return say_skipped("no openssl") };
    let none = "does not offer TLS";
    let cases = [
        ("", ""),
        ("sslmode=prefer&channel_binding=prefer&gssencmode=disable&connect_timeout=5&application_name=a", ""),
        ("sslmode=allow", ""),
        ("requiressl=0", ""),
        ("sslmode=disable PGSSLMODE=require PGSSLROOTCERT=real.crt", ""),
        ("sslmode=require", none),
        ("ssl-mode=REQUIRE", none),
        ("%73slmode=require", none),
        ("sslmode=verify-ca&sslrootcert=real.crt", none),
        ("sslmode=require&sslmode=disable", none),
        ("ssl=true", none),
        ("requiressl=1", none),
        ("sslnegotiation=direct", none),
        ("sslrootcert=real.crt", none),
        ("sslrootcert=system SSL_CERT_FILE=real.crt", none),
        (" PGSSLMODE=require", none),
        ("sslmode= PGSSLMODE=require", none),
        (" PGREQUIRESSL=1", none),
        (" PGSSLNEGOTIATION=direct", none),
        (" PGSSLROOTCERT=real.crt", none),
        ("sslmode=require&host=/nowhere", "Unix socket"),
        ("sslmode=disable&sslrootcert=system", "contradicts"),
        ("sslmode=required", "sslmode is"),
        (" PGSSLMODE=verify_full", "sslmode is"),
        ("ssl=1", "use sslmode"),
        ("requiressl=true", "use sslmode"),
        ("sslMode=verify-full", "write sslmode"),
        ("ssl_mode=require", "write sslmode"),
        ("tls=true", "no parameter \"tls\""),
        ("channel_binding=require", "channel_binding"),
        (" PGCHANNELBINDING=require", "PGCHANNELBINDING"),
        ("gssencmode=require", "gssencmode"),
        (" PGGSSENCMODE=require", "PGGSSENCMODE"),
        ("require_auth=scram-sha-256", "require_auth"),
        ("sslcertmode=require", "sslcertmode"),
        ("sslcrl=real.crl", "sslrootcert"),
        ("sslcrldir=lists", "sslcrldir"),
        (" PGSERVICE=models", "PGSERVICE"),
    ];
    expect(&folder, &postgres.url, &cases);

    let url = format!("{}?ssl=true", postgres.url);
    let said = refusal(&["--database-url", &url]);
    assert!(said.contains(none) && !said.contains("waiting"), "{said}");
    let mut sidecar = millrace();
    sidecar.args(["sidecar", "--listen", "127.0.0.1:0", "--cluster-secret", SECRET, "--database-url", &url]);
    assert!(String::from_utf8(sidecar.output().unwrap().stderr).unwrap().contains(none));
}

/// The authority `real` signs `server`, for 127.0.0.1, and `client`. `other` and `alone` sign only themselves.
fn certificates() -> std::io::Result<TempDir> {
    let folder = tempfile::tempdir()?;
    let openssl = |line: &str| {
        let output = Command::new("openssl").args(line.split_whitespace()).current_dir(&folder).output()?;
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        std::io::Result::Ok(())
    };
    let (signed, named) =
        ("-CA real.crt -CAkey real.key -addext basicConstraints=CA:FALSE", "-addext subjectAltName=IP:127.0.0.1");
    let server = format!("{signed} {named}");
    for (name, more) in [("real", ""), ("other", ""), ("alone", named), ("server", &server), ("client", signed)] {
        let new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
        openssl(&format!("{new} -subj /CN={name} -keyout {name}.key -out {name}.crt {more}"))?;
    }
    let settings = "[ca]\ndefault_ca = it\n[it]\ndatabase = index\ncrlnumber = number\ndefault_md = sha256\n";
    for (name, content) in [("ca.cnf", settings), ("index", ""), ("number", "01")] {
        fs::write(folder.path().join(name), content)?;
    }
    let authority = "ca -config ca.cnf -cert real.crt -keyfile real.key";
    for step in ["-gencrl -crldays 1 -out real.crl", "-revoke server.crt", "-gencrl -crldays 1 -out revoked.crl"] {
        openssl(&format!("{authority} {step}"))?;
    }
    Ok(folder)
}

/// It takes no connection without TLS.
fn with_tls(postgres: &Postgres, folder: &TempDir, certificate: &str) {
    let read = |name: &str| fs::read(folder.path().join(name)).unwrap();
    postgres.write("server.crt", read(&format!("{certificate}.crt")));
    postgres.write("server.key", read(&format!("{certificate}.key")));
    postgres.write("clients.crt", read("real.crt"));
    let rules = ["client 127.0.0.1/32 cert", "secretive 127.0.0.1/32 scram-sha-256", "postgres 127.0.0.1/32 trust"];
    postgres.write("pg_hba.conf", rules.map(|rule| format!("hostssl all {rule}\n")).concat());
    postgres.configure(&["ssl = on", "ssl_ca_file = 'clients.crt'", "ssl_max_protocol_version = 'TLSv1.2'"]);
    postgres.crash_and_start();
}

#[test]
fn a_named_authority_is_checked_and_is_the_only_one_trusted() {
    let Some(postgres) = Postgres::start() else { return };
    let Ok(folder) = certificates() else { return say_skipped("no openssl") };
    postgres
        .database()
        .execute("CREATE ROLE client LOGIN SUPERUSER; CREATE ROLE secretive LOGIN SUPERUSER PASSWORD 'a+%2F b'");
    with_tls(&postgres, &folder, "server");
    let port = postgres.url.split([':', '/']).nth(4).unwrap();
    let passwords = folder.path().join("passwords");
    fs::write(&passwords, format!("127.0.0.1:{port}:*:secretive:a+%2F b\n")).unwrap();
    fs::set_permissions(passwords, std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();

    let (stranger, misnamed) = ("UnknownIssuer", "not valid for name");
    let cases = [
        ("", ""),
        ("ssl=true", ""),
        ("sslnegotiation=direct", ""),
        ("sslmode=require&sslrootcert=real.crt", ""),
        ("sslmode=verify-full&sslrootcert=real.crt", ""),
        ("sslrootcert=other.crt", stranger),
        ("sslmode=prefer&sslrootcert=other.crt", stranger),
        ("sslmode=require&sslrootcert=other.crt", stranger),
        ("sslmode=require PGSSLROOTCERT=other.crt", stranger),
        ("sslmode=require&sslrootcert=absent.crt", "absent.crt"),
        ("sslmode=require&sslrootcert=real.key", "holds none"),
        // With the system's authorities standing in for a public one.
        ("sslmode=verify-full SSL_CERT_FILE=real.crt", ""),
        ("sslrootcert=system SSL_CERT_FILE=real.crt", ""),
        ("sslrootcert=system SSL_CERT_FILE=other.crt", stranger),
        ("sslmode=verify-full&sslrootcert=other.crt SSL_CERT_FILE=real.crt", stranger),
        // Under another name.
        ("host=db.test&hostaddr=127.0.0.1&sslmode=verify-ca&sslrootcert=real.crt", ""),
        ("host=db.test&hostaddr=127.0.0.1&sslmode=verify-ca&sslrootcert=other.crt", stranger),
        ("host=db.test&hostaddr=127.0.0.1&sslmode=verify-full&sslrootcert=real.crt", misnamed),
        ("host=db.test&hostaddr=127.0.0.1&sslmode=verify-ca SSL_CERT_FILE=real.crt", misnamed),
        ("sslrootcert=real.crt&sslcrl=real.crl", ""),
        ("sslrootcert=real.crt&sslcrl=revoked.crl", "Revoked"),
        ("sslrootcert=real.crt&sslcrl=absent.crl", "absent.crl"),
        ("ssl=true&ssl_min_protocol_version=TLSv1.3", "TLS failed"),
        ("ssl=true&user=client&sslcert=client.crt&sslkey=client.key", ""),
        ("ssl=true&user=client", "certificate"),
        ("ssl=true&user=secretive&password=a%2B%252F%20b", ""),
        ("ssl=true&user=secretive PGPASSFILE=passwords", ""),
        ("ssl=true&user=secretive&password=wrong", "password"),
    ];
    expect(&folder, &postgres.url, &cases);

    let home = folder.path().join(".postgresql");
    fs::create_dir(&home).unwrap();
    for (from, to, naming) in
        [("other.crt", "root.crt", stranger), ("real.crt", "root.crt", ""), ("revoked.crl", "root.crl", "Revoked")]
    {
        fs::copy(folder.path().join(from), home.join(to)).unwrap();
        expect(
            &folder,
            &postgres.url,
            &[("sslmode=require", naming), ("sslmode=verify-full SSL_CERT_FILE=real.crt", naming)],
        );
    }
}

#[test]
fn a_server_checks_each_new_connection() {
    let Some(postgres) = Postgres::start() else { return };
    let Ok(folder) = certificates() else { return say_skipped("no openssl") };
    with_tls(&postgres, &folder, "alone");
    let database = postgres.database();
    let query = format!("sslmode=verify-full&application_name=mine&sslrootcert={}/alone.crt", folder.path().display());
    let mut server = Server::start(&["--database-url", &format!("{}?{query}", database.url())]);
    let dense = Dense::new(800, 1);
    server.upload("m", dense.onnx());
    assert!(server.get("/v1/models/m/versions/1/program").body == dense.onnx());
    assert!(database.rows("pg_stat_activity JOIN pg_stat_ssl USING (pid) WHERE ssl AND application_name = 'mine'") > 1);

    // The system trusts the certificate that comes next, and the URL does not.
    server.restart_with(|command| {
        command.env("SSL_CERT_FILE", folder.path().join("real.crt"));
    });
    with_tls(&postgres, &folder, "server");
    eventually("it is refused", || server.delete("/v1/models/absent").text().contains("UnknownIssuer"));
    with_tls(&postgres, &folder, "alone");
    eventually("it is taken again", || server.delete("/v1/models/m").status == 204);
}
