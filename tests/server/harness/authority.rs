//! Certificates for 127.0.0.1, from an authority that a test makes.

use std::process::Command;

use tempfile::TempDir;

pub struct Authority(TempDir);

impl Authority {
    /// It has `ca.pem`, and has signed `cert.pem`, whose key is `key.pem`.
    pub fn new() -> Self {
        let authority = Self(tempfile::tempdir().unwrap());
        let new_key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
        let leaf = "-addext basicConstraints=critical,CA:FALSE -addext subjectAltName=IP:127.0.0.1";
        authority
            .openssl(&format!("req -x509 {new_key} -subj /CN=ca-{} -keyout ca.key -out ca.pem", fastrand::u64(..)));
        authority.openssl(&format!("req -new {new_key} -subj /CN=node {leaf} -keyout key.pem -out request.pem"));
        authority.sign("cert.pem", 30);
        authority
    }

    /// With 0 days, it is valid only for the second in which it is signed.
    pub fn sign(&self, name: &str, days: u32) {
        let signer = "-CA ca.pem -CAkey ca.key -copy_extensions copy";
        self.openssl(&format!("x509 -req -in request.pem {signer} -days {days} -out {name}"));
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().into()
    }

    /// `--tls-cert`, `--tls-key` and `--tls-ca`.
    pub fn flags(&self) -> [String; 3] {
        ["cert", "key", "ca"].map(|flag| format!("--tls-{flag}={}", self.path(&format!("{flag}.pem"))))
    }

    pub fn openssl(&self, arguments: &str) {
        let made = Command::new("openssl").args(arguments.split(' ')).current_dir(&self.0).output();
        let made = made.expect("openssl is missing; tests/run installs it");
        assert!(made.status.success(), "{made:?}");
    }
}
