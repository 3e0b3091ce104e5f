//! A request's pictures, from their files to the model's outputs for each.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use millrace_engine::admitted::{Admitted, Outcomes};
use millrace_engine::catalog::Assets;
use millrace_engine::error::{Error, Result};
use millrace_engine::memory::Charge;
use millrace_ir::Tensor;
use millrace_media::{Picture, PixelFeed};

use crate::inputs::task_of;

/// Each file, with what errors call it.
pub struct Pictures(pub Arc<[(String, Bytes)]>);

impl Pictures {
    /// Nothing is decoded until every header has been accepted, and nothing runs until all is decoded.
    pub(crate) async fn run(&self, request: &Admitted) -> Result<Outcomes> {
        let opened = self.open(request).await?;
        let decodings = opened.into_iter().enumerate().map(|(index, picture)| async move {
            decode(request, picture).await.map_err(|error| error.in_field(&self.0[index].0))
        });
        let mut decodings = stream::iter(decodings).buffered(request.lanes());
        let (mut tensors, mut memory) = (Vec::new(), request.memory());
        while let Some((tensor, charge)) = decodings.next().await.transpose()? {
            tensors.push(tensor);
            memory.absorb(charge);
        }
        let (input, outputs) = (&feed_of(&request.assets)?.input, &task_of(&request.assets)?.description.outputs);
        request.run_all(tensors.len(), |index| vec![(input.clone(), tensors[index].clone())], outputs).await
    }

    async fn open(&self, request: &Admitted) -> Result<Vec<Picture>> {
        // A decoder may copy its file to read the header.
        let (files, bytes) = (self.0.clone(), self.0.iter().map(|(_, file)| 2 * file.len()).max().unwrap_or(0));
        let open = |(place, file): &(String, Bytes)| {
            Picture::open(file.clone()).map_err(|error| Error::from(error).in_field(place))
        };
        request.compute((bytes, "reading the pictures"), move || files.iter().map(open).collect()).await
    }
}

async fn decode(request: &Admitted, picture: Picture) -> Result<(Tensor, Charge)> {
    let (assets, bytes) = (request.assets.clone(), feed_of(&request.assets)?.working_bytes(&picture));
    let work = move || Ok(feed_of(&assets)?.pixels(&picture)?);
    let (tensor, mut charge) =
        (request.compute((bytes, "decoding the picture's pixels"), work).await?, request.memory());
    charge.grow(tensor.size_bytes(), "the pixels").await?;
    Ok((tensor, charge))
}

fn feed_of(assets: &Assets) -> Result<&PixelFeed> {
    task_of(assets)?.pixels.as_ref().ok_or_else(|| Error::invalid("the model takes no pictures"))
}
