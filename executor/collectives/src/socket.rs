//! Sockets as links want them.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use tokio::net::{TcpSocket, TcpStream, lookup_host};
use tokio::time::timeout;

/// Connects to the first of the name's addresses that answers.
pub async fn connect(name: &str, patience: Duration) -> io::Result<TcpStream> {
    connect_to_any(&Vec::from_iter(lookup_host(name).await?), patience).await
}

/// Each address has an equal share of the time, so that a silent one leaves some for the rest.
async fn connect_to_any(addresses: &[SocketAddr], patience: Duration) -> io::Result<TcpStream> {
    let mut outcome = Err(io::Error::other("the name has no address"));
    for &address in addresses {
        let attempt = async {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_nodelay(true)?;
            if address.ip().is_loopback() {
                stop_pacing(&socket);
            }
            socket.connect(address).await
        };
        outcome =
            timeout(patience / addresses.len() as u32, attempt).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

/// Two ends of a stream that no other process can reach. They are Unix sockets, which read and write as TCP's do.
pub fn pair() -> io::Result<(TcpStream, TcpStream)> {
    let adopt = |end: UnixStream| {
        end.set_nonblocking(true)?;
        TcpStream::from_std(OwnedFd::from(end).into())
    };
    let (one, other) = UnixStream::pair()?;
    Ok((adopt(one)?, adopt(other)?))
}

/// Nothing congests loopback, where pacing as BBR does only costs a timer for each packet.
pub fn stop_pacing(_socket: &impl AsRawFd) {
    #[cfg(target_os = "linux")]
    // SAFETY: the descriptor is open, and the length is the name's. If this is refused, the default stays.
    unsafe {
        libc::setsockopt(_socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_CONGESTION, c"reno".as_ptr().cast(), 4);
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_silent_address_leaves_time_for_the_next() {
        let listen = || {
            let socket = TcpSocket::new_v4().unwrap();
            socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
            socket.listen(0).unwrap()
        };
        let listeners = [listen(), listen()];
        let addresses = listeners.each_ref().map(|listener| listener.local_addr().unwrap());
        // Linux ignores those who come to a full backlog.
        let _waiting = TcpStream::connect(addresses[0]).await.unwrap();
        let patience = Duration::from_secs(10);
        let stream = timeout(patience, connect_to_any(&addresses, patience)).await.unwrap().unwrap();
        assert_eq!(stream.peer_addr().unwrap(), addresses[1]);
    }
}
