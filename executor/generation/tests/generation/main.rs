//! Generation with no model: the tests make up the logits.

mod batcher;
mod grammar;
mod replies;
mod sampling;
mod support;
mod text;
