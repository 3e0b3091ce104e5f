//! A proxy in front of a sidecar, which splits and delays what passes, and now and then loses a connection.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};

#[derive(Default)]
pub struct Weather {
    pub seed: u64,
    pub delays: AtomicBool,
    pub loses: AtomicBool,
    pub losses: AtomicUsize,
}

pub async fn proxy(listener: TcpListener, to: String, weather: Arc<Weather>, mut rng: Rng) {
    while let Ok((mut near, _)) = listener.accept().await {
        let (to, weather, rngs) = (to.clone(), weather.clone(), (rng.fork(), rng.fork()));
        tokio::spawn(async move {
            let mut far = TcpStream::connect(to).await?;
            near.set_nodelay(true).and(far.set_nodelay(true))?;
            let (near, far) = (near.split(), far.split());
            tokio::select! {
                ended = carry(near.0, far.1, &weather, rngs.0) => ended,
                ended = carry(far.0, near.1, &weather, rngs.1) => ended,
            }
        });
    }
}

async fn carry(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>, weather: &Weather, mut rng: Rng) -> std::io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        // Odd sizes cut messages and elements in two.
        let most = if rng.u8(..4) == 0 { rng.usize(1..8) } else { rng.usize(1..buffer.len()) };
        let count = from.read(&mut buffer[..most]).await?;
        if weather.delays.load(Relaxed) && rng.u8(..8) == 0 {
            tokio::time::sleep(Duration::from_millis(rng.u64(..8))).await;
        }
        let is_lost = weather.loses.load(Relaxed) && rng.u16(..300) == 0;
        weather.losses.fetch_add(is_lost.into(), Relaxed);
        if count == 0 || is_lost {
            return Ok(());
        }
        to.write_all(&buffer[..count]).await?;
    }
}
