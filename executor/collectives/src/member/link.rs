//! Opening links through the sidecar, and taking those that it offers.

use std::io;
use std::sync::Arc;

use millrace_ir::Result;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{Contact, Group, Host, Session};
use crate::frame::{self, GREETING_BYTES};
use crate::proto::{CircuitEnd, Hello, Offer, Welcome};
use crate::relay::{Hop, relay};
use crate::socket;

impl Contact {
    async fn greet(&self, hello: Hello) -> io::Result<TcpStream> {
        let mut link = socket::connect(&self.sidecar, self.patience).await?;
        if let Some(tls) = &self.tls {
            // Steps read and write a bare socket, so a task encrypts what passes through a pair of them.
            let (secure, (near, far)) = (tls.connect(link, &self.sidecar).await?, socket::pair()?);
            self.spawn(relay(Hop::Plain(far), secure));
            link = near;
        }
        frame::greet(&mut link, &Hello { token: self.secret.token(), ..hello }).await?;
        Ok(link)
    }
}

impl Group {
    /// A link to a rank's server: part of a circuit, or else for calls.
    pub(super) async fn open_link(&self, rank: usize, circuit: Option<CircuitEnd>) -> Result<TcpStream> {
        let open = async {
            let to = self.table.devices[rank].node.clone();
            let mut link = self.contact.greet(Hello { to, circuit, ..Hello::default() }).await?;
            let Welcome { refusal } = frame::read(&mut link, GREETING_BYTES).await?;
            refusal.map_or(Ok(link), |why| Err(io::Error::other(why)))
        };
        self.while_alive(async {
            let opened =
                timeout(self.contact.patience, open).await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
            opened.map_err(|error| self.end(self.lost(rank, error)))
        })
        .await
    }
}

impl Session {
    pub(super) async fn take(self: Arc<Self>, offer: Offer, host: Arc<dyn Host>) -> io::Result<()> {
        let mut link = self.contact.greet(Hello { ticket: offer.ticket, ..Hello::default() }).await?;
        let Some(end) = offer.circuit else {
            frame::write(&mut link, &Welcome::default()).await?;
            return self.answer_calls(link, &*host).await;
        };
        // A link from an epoch that is over is refused.
        let group = self.current(end.group.as_ref(), end.to_rank).filter(|_| end.from_rank < end.to_rank);
        let refusal = group.is_none().then(|| "it has left that epoch of the group".into());
        frame::write(&mut link, &Welcome { refusal }).await?;
        if let Some(group) = group {
            group.add_to_circuit(&end, link, host);
        }
        Ok(())
    }
}
