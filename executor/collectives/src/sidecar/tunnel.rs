//! Joins the hops of a link. A link is cut when the node at either end is lost, which is how servers learn of that.

use std::io;
use std::sync::Arc;

use tokio::io::AsyncReadExt;
use tokio::sync::oneshot;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::Sidecar;
use super::local::Attachment;
use crate::frame::{self, GREETING_BYTES};
use crate::proto::event::Kind;
use crate::proto::{Hello, Offer, Welcome};
use crate::relay::{Hop, relay};
use crate::secret::WRONG_SECRET;
use crate::socket;

/// The next hop, and the lives of this node and the other.
type Onward = (Hop, CancellationToken, CancellationToken);

impl Sidecar {
    pub(super) async fn serve_link(self: &Arc<Self>, mut hop: Hop) {
        let hello = async {
            let mut stream = hop.stream();
            stream.read_u8().await?;
            frame::read::<Hello>(&mut stream, GREETING_BYTES).await
        };
        let Ok(Ok(hello)) = timeout(self.config.patience, hello).await else { return };
        let onward = match self.attached() {
            _ if !self.config.secret.admits(hello.token.as_bytes()) => Err(WRONG_SECRET.into()),
            Ok(attachment) if hello.ticket != 0 => {
                let offer = attachment.offers.lock().remove(&hello.ticket);
                return drop(offer.map(|offer| offer.send(hop)));
            }
            Ok(attachment) if hello.from.is_none() => self.dial(&attachment, hello).await,
            Ok(attachment) => self.deliver(&attachment, hello, hop.is_certified()).await,
            Err(why) => Err(why),
        };
        match onward {
            Ok((next, own, other)) => _ = own.run_until_cancelled(other.run_until_cancelled(relay(hop, next))).await,
            Err(why) => _ = frame::write(&mut hop.stream(), &Welcome { refusal: Some(why) }).await,
        }
    }

    async fn dial(self: &Arc<Self>, attachment: &Attachment, hello: Hello) -> Result<Onward, String> {
        let to = hello.to.clone().unwrap_or_default();
        let life = self.life_of(&to).await?;
        let connect = async {
            let stream = socket::connect(&to.address, self.config.patience).await?;
            let mut hop = match &self.config.tls {
                Some(tls) => tls.client.connect(stream, &to.address).await?,
                None => Hop::Plain(stream),
            };
            frame::greet(&mut hop.stream(), &Hello { from: attachment.node.id.clone(), ..hello }).await?;
            Ok::<_, io::Error>(hop)
        };
        let hop = timeout(self.config.patience, connect).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        Ok((hop.map_err(|error| error.to_string())?, attachment.life.clone(), life))
    }

    async fn deliver(
        self: &Arc<Self>,
        attachment: &Attachment,
        hello: Hello,
        is_certified: bool,
    ) -> Result<Onward, String> {
        self.check_certified(is_certified)?;
        // A node that has restarted is another node.
        if hello.to != attachment.node.id {
            return Err("the node has restarted".into());
        }
        let life = self.life_of(&hello.from.unwrap_or_default()).await?;
        let (ticket, (offer, claim)) = (fastrand::u64(1..), oneshot::channel());
        attachment.offers.lock().insert(ticket, offer);
        attachment.tell(Kind::Offer(Offer { ticket, circuit: hello.circuit }));
        let hop = attachment.life.run_until_cancelled(timeout(self.config.patience, claim)).await;
        attachment.offers.lock().remove(&ticket);
        let hop = hop.and_then(|hop| hop.ok()?.ok()).ok_or("its server does not answer")?;
        Ok((hop, attachment.life.clone(), life))
    }
}
