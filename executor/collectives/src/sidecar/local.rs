//! The sidecar's own server.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::Sidecar;
use crate::proto::event::Kind;
use crate::proto::{Event, Node, NodeId, View};
use crate::relay::Hop;

pub(super) type Events = mpsc::UnboundedReceiver<Result<Event, Status>>;

/// One stay of a server.
pub(super) struct Attachment {
    pub node: Node,
    pub is_leaving: AtomicBool,
    pub failed_devices: Mutex<Vec<u32>>,
    /// Ends with the stay.
    pub life: CancellationToken,
    /// Links that wait for the server, by ticket.
    pub offers: Mutex<HashMap<u64, oneshot::Sender<Hop>>>,
    events: mpsc::UnboundedSender<Result<Event, Status>>,
}

impl Attachment {
    pub fn tell(&self, event: Kind) {
        // If the server has gone, `life` is about to say so.
        let _ = self.events.send(Ok(Event { kind: Some(event) }));
    }
}

impl Sidecar {
    pub(super) fn attached(&self) -> Result<Arc<Attachment>, String> {
        self.attachment.borrow().clone().ok_or_else(|| format!("sidecar {} has no server", self.config.address))
    }

    /// Has groups form without the attached server, which detaches once it has finished what it has begun.
    pub fn leave(&self) {
        self.attachment.send_modify(|held| held.iter().for_each(|it| it.is_leaving.store(true, Ordering::Relaxed)));
    }

    pub(super) fn attach(self: &Arc<Self>, mut node: Node) -> Result<Events, Status> {
        node.id = Some(NodeId { address: self.config.address.clone(), incarnation: fastrand::u64(1..) });
        let (events, received) = mpsc::unbounded_channel();
        let (life, is_leaving) = (self.stopped.child_token(), AtomicBool::new(false));
        let failed_devices = Mutex::new(node.failed_devices.clone());
        let attachment =
            Arc::new(Attachment { node, is_leaving, failed_devices, life, offers: Mutex::default(), events });
        attachment.tell(Kind::View(self.view(&attachment)));
        if !self.attachment.send_if_modified(|held| Arc::ptr_eq(held.get_or_insert(attachment.clone()), &attachment)) {
            return Err(Status::already_exists("it has a server already, and each server needs a sidecar of its own"));
        }
        let sidecar = self.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = attachment.events.closed() => {}
                () = attachment.life.cancelled() => {}
                () = sidecar.show_views(&attachment) => {}
            }
            attachment.life.cancel();
            sidecar.attachment.send_replace(None);
        });
        Ok(received)
    }

    fn view(&self, attachment: &Attachment) -> View {
        let nodes = self.peers.all().values().filter_map(|peer| peer.node().cloned()).collect();
        View { own: attachment.node.id.clone(), nodes }
    }

    async fn show_views(&self, attachment: &Attachment) {
        let (mut peers, mut shown) = (self.peers.subscribe(), None);
        loop {
            let view = self.view(attachment);
            if shown.replace(view.clone()).as_ref() != Some(&view) {
                attachment.tell(Kind::View(view));
            }
            let _ = peers.changed().await;
        }
    }
}
