//! What is derived from the cluster's secret. The secret itself is never sent or stored.

use blake3::Hash;
use tonic::service::Interceptor;
use tonic::{Request, Status};

const TOKEN_KEY: &str = "millrace-token";
pub(crate) const WRONG_SECRET: &str = "the cluster secrets differ";

#[derive(Clone)]
pub struct Secret {
    token: Hash,
    cluster: String,
}

impl Secret {
    pub fn new(secret: &str) -> Self {
        let derive = |purpose| Hash::from_bytes(blake3::derive_key(purpose, secret.as_bytes()));
        Self { token: derive("millrace cluster token"), cluster: derive("millrace cluster name").to_hex()[..16].into() }
    }

    /// Tells this cluster's rows in the database from those of a cluster with another secret.
    pub fn cluster(&self) -> &str {
        &self.cluster
    }

    pub(crate) fn token(&self) -> String {
        self.token.to_hex().to_string()
    }

    /// Hashes are compared in constant time.
    pub(crate) fn admits(&self, token: &[u8]) -> bool {
        Hash::from_hex(token).is_ok_and(|token| token == self.token)
    }

    pub(crate) fn check(&self, request: Request<()>) -> Result<Request<()>, Status> {
        let is_admitted = request.metadata().get(TOKEN_KEY).is_some_and(|token| self.admits(token.as_bytes()));
        if is_admitted { Ok(request) } else { Err(Status::unauthenticated(WRONG_SECRET)) }
    }
}

/// Adds the token to a client's calls.
impl Interceptor for Secret {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert(TOKEN_KEY, self.token().parse().expect("hex is ASCII"));
        Ok(request)
    }
}
