//! The start of a connection to a port with TLS. It is in the connection's own task, so it holds nobody else up.

use std::io;
use std::pin::pin;
use std::time::{Duration, Instant};

use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use super::socket::Stream;
use super::{Connections, TICK};

const HANDSHAKE_BYTE: u8 = 0x16;
const LONGEST_HANDSHAKE: Duration = Duration::from_secs(10);

/// In the extensions of a request that came without TLS to a port that has it.
#[derive(Clone, Copy)]
pub struct Cleartext;

/// `None` if the client fails or stalls. One that speaks plain HTTP is kept, so that it can be told why it is refused.
pub async fn accept(
    all: &Connections,
    tls: &TlsAcceptor,
    stream: TcpStream,
) -> Option<(Box<dyn Stream>, Option<Cleartext>)> {
    let began = Instant::now();
    let mut handshake = pin!(async {
        let mut first = [0];
        stream.peek(&mut first).await?;
        io::Result::Ok(match first {
            [HANDSHAKE_BYTE] => (Box::new(tls.accept(stream).await?) as Box<dyn Stream>, None),
            _ => (Box::new(stream) as _, Some(Cleartext)),
        })
    });
    loop {
        match tokio::time::timeout(TICK, &mut handshake).await {
            Ok(outcome) => return outcome.inspect_err(|error| tracing::debug!(%error, "a TLS handshake failed")).ok(),
            Err(_) if began.elapsed() > all.patience().min(LONGEST_HANDSHAKE) || all.is_past_grace() => return None,
            Err(_) => {}
        }
    }
}
