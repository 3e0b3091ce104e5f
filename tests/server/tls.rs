//! TLS on the public port, through the client commands and curl.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use crate::harness::programs::times;
use crate::harness::{Authority, Server, Shell, eventually, refusal};

fn serve(authority: &Authority, more: &[&str]) -> (Server, Shell) {
    let [certificate, key, _] = authority.flags();
    let server = Server::start(&[&[certificate.as_str(), &key], more].concat());
    let mut shell = Shell::of(&server);
    shell.variables = vec![("MILLRACE_URL", format!("https://{}", server.address))];
    (server, shell)
}

fn is_trusted(shell: &Shell, authority: &str) -> bool {
    shell.run(&format!("models --tls-ca {authority}")).status == Some(0)
}

#[test]
fn both_versions_of_http_are_served_and_each_slip_names_its_remedy() {
    let authority = Authority::new();
    let ((server, shell), root) = (serve(&authority, &[]), authority.path("ca.pem"));
    assert!(server.log().contains(&format!("model.onnx https://{}/v1/", server.address)));
    shell.write("m.json", times(2));
    shell.succeeds(&format!("push m.json --tls-ca {root}"));
    for (flags, version) in [("--http2", "2"), ("--http1.1 --tls-max 1.2", "1.1")] {
        let mut curl = Command::new("curl");
        curl.args(["-sf", "--noproxy", "*", "--cacert", &root, "-w", " %{http_version}"]).args(flags.split(' '));
        let said =
            String::from_utf8(curl.arg(format!("https://{}/v1/models", server.address)).output().unwrap().stdout);
        assert!(said.as_ref().is_ok_and(|it| it.contains(r#""name":"m""#) && it.ends_with(version)), "{said:?}");
    }

    server.get("/v1/models").assert_refused(400, "invalid_request", &["https://"]);
    server.get("/v2/health/ready").json(200);
    shell.fails(&format!("models --tls-ca {}", Authority::new().path("key.pem")), "--tls-ca");
    let other = Authority::new();
    shell.fails(&format!("models --tls-ca {}", other.path("ca.pem")), "name the authority");
    shell.fails(&format!("models --tls-ca {}", authority.path("key.pem")), "not a PEM certificate");
    let by_name = server.address.replace("127.0.0.1", "localhost");
    shell.fails(&format!("models --tls-ca {root} --url https://{by_name}"), "a host that its certificate names");
    let plain = Server::start(&[]);
    shell.fails(&format!("models --tls-ca {root} --url https://{}", plain.address), "start --url with http://");
}

#[test]
fn a_renewed_certificate_is_served_and_a_bad_one_leaves_the_old() {
    let [first, second] = [(); 2].map(|()| Authority::new());
    let (server, shell) = serve(&first, &[]);
    let (old, new) = (first.path("ca.pem"), second.path("ca.pem"));
    let put = |from: &str, to: &str| fs::copy(second.path(from), first.path(to)).map(drop).unwrap();
    let is_kept = |why: &str| {
        eventually(why, || server.log().contains(why));
        assert!(is_trusted(&shell, &old), "{why}");
    };
    second.sign("expired.pem", 0);
    put("cert.pem", "cert.pem");
    is_kept("is not the key of");
    put("ca.key", "cert.pem");
    is_kept("is not a PEM certificate");
    fs::remove_file(first.path("key.pem")).unwrap();
    is_kept("cannot read --tls-key");
    let checks = || Command::new("openssl").args(["verify", "-CAfile", &new, &second.path("expired.pem")]).output();
    eventually("the certificate expires", || !checks().unwrap().status.success());
    // For OpenSSL the last second is already too late.
    std::thread::sleep(std::time::Duration::from_secs(1));
    put("expired.pem", "cert.pem");
    put("key.pem", "key.pem");
    is_kept("has expired");

    // As Notepad saves it.
    let pem = fs::read_to_string(second.path("cert.pem")).unwrap();
    fs::write(first.path("cert.pem"), format!("\u{feff}{}", pem.replace('\n', "\r\n"))).unwrap();
    eventually("the new one is served", || is_trusted(&shell, &new));
    assert!(!is_trusted(&shell, &old) && !server.log().contains("PRIVATE"));
}

#[test]
fn handshakes_that_stall_hold_up_neither_others_nor_a_stop() {
    let authority = Authority::new();
    let stall = |server: &Server, start: &[u8]| {
        let mut client = TcpStream::connect(&server.address).unwrap();
        client.write_all(start).unwrap();
        client
    };
    let (mut server, shell) = serve(&authority, &[]);
    let stalled = [&b""[..], b"\x16\x03"].map(|start| stall(&server, start));
    assert!(is_trusted(&shell, &authority.path("ca.pem")));
    server.signal(libc::SIGTERM);
    assert!(server.wait().success());
    drop(stalled);

    let (server, _) = serve(&authority, &["--idle-timeout", "1s"]);
    assert_eq!(stall(&server, b"\x16\x03").read(&mut [0]).unwrap(), 0);
}

#[test]
fn files_that_cannot_be_served_stop_the_start_and_are_named() {
    let [authority, other] = [(); 2].map(|()| Authority::new());
    authority.openssl("pkey -in key.pem -aes256 -passout pass:secret -out locked.pem");
    authority.openssl("x509 -in cert.pem -outform der -out cert.der");
    let own = |name| authority.path(name);
    for (certificate, key, naming) in [
        (own("absent.pem"), own("key.pem"), "absent.pem"),
        (own("key.pem"), own("cert.pem"), "is not a PEM certificate"),
        (own("cert.der"), own("key.pem"), "PEM"),
        (own("cert.pem"), own("locked.pem"), "password"),
        (own("cert.pem"), other.path("key.pem"), "is not the key of"),
    ] {
        let said = refusal(&["--tls-cert", &certificate, "--tls-key", &key]);
        assert!(said.contains(naming), "{said}");
    }
}
