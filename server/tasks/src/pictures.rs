//! A request's pictures, from their files to the model's outputs for each.

use std::sync::Arc;

use bytes::Bytes;
use millrace_engine::admitted::{Admitted, Outcomes, RunInputs};
use millrace_engine::catalog::Assets;
use millrace_engine::error::{Error, Result};
use millrace_engine::memory::Charge;
use millrace_media::{Picture, PixelFeed};
use tokio::sync::Semaphore;

use crate::inputs::task_of;

const OPENING: &str = "reading the pictures";
/// Measuring a TIFF walks its directory, which in so few bytes is sooner done than handed to a lane.
const INLINE_BYTES: usize = 1 << 20;

/// Each file, with what errors call it.
pub struct Pictures(pub Arc<[(String, Bytes)]>);

impl Pictures {
    /// Nothing is decoded until every header has been accepted. Then each picture is decoded just before its run, so the
    /// pixels that are held do not grow with their number.
    pub(crate) async fn run(&self, request: &Admitted) -> Result<Outcomes> {
        // One that only waited for a lane would hold a whole picture's memory meanwhile.
        let (opened, turns) = (&self.open(request).await?, &Semaphore::new(request.lanes()));
        let inputs = |index: usize| async move {
            let _turn = turns.acquire().await;
            decode(request, opened[index].clone()).await.map_err(|error| error.in_field(&self.0[index].0))
        };
        request.run_all(opened.len(), inputs, &task_of(&request.assets)?.description.outputs).await
    }

    async fn open(&self, request: &Admitted) -> Result<Vec<Picture>> {
        let (files, is_light) =
            (self.0.clone(), self.0.iter().map(|(_, file)| file.len()).sum::<usize>() <= INLINE_BYTES);
        let measure = move || Ok(files.iter().map(|(_, file)| Picture::opening_bytes(file)).max().unwrap_or(0));
        let bytes = if is_light { measure() } else { request.compute((0, OPENING), measure).await }?;

        let (assets, files) = (request.assets.clone(), self.0.clone());
        let open = move |(place, file): &(String, Bytes)| {
            feed_of(&assets)?.open(file.clone()).map_err(|error| Error::from(error).in_field(place))
        };
        request.compute((bytes, OPENING), move || files.iter().map(open).collect()).await
    }
}

async fn decode(request: &Admitted, picture: Picture) -> Result<RunInputs> {
    let (assets, bytes) = (request.assets.clone(), feed_of(&request.assets)?.working_bytes(&picture));
    let work = move |mut charge: Charge| {
        let feed = feed_of(&assets)?;
        let pixels = feed.pixels(&picture)?;
        charge.shrink_to(pixels.size_bytes());
        Ok(RunInputs { tensors: vec![(feed.input.clone(), pixels)], charge: Some(charge) })
    };
    request.compute_charged((bytes, "decoding the picture's pixels"), work).await
}

fn feed_of(assets: &Assets) -> Result<&PixelFeed> {
    task_of(assets)?.pixels.as_ref().ok_or_else(|| Error::invalid("the model takes no pictures"))
}
