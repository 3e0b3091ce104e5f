//! Sockets as links want them.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use tokio::net::{TcpSocket, TcpStream, lookup_host};

/// Connects to the first of the name's addresses that answers.
pub async fn connect(name: &str) -> io::Result<TcpStream> {
    let mut outcome = Err(io::Error::other("the name has no address"));
    for address in lookup_host(name).await? {
        let attempt = async {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_nodelay(true)?;
            if address.ip().is_loopback() {
                stop_pacing(&socket);
            }
            socket.connect(address).await
        };
        outcome = attempt.await;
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
