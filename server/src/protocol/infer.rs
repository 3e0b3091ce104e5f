//! An inference as the protocol has it: the engine's request, and the outputs to be ranked afterwards.

use std::sync::Arc;

use millrace_engine::Engine;
use millrace_engine::catalog::Version;
use millrace_engine::error::Result;
use millrace_engine::inference::{Answer, Inference};
use millrace_engine::keys::Caller;

use super::classification::{Ranking, classify};

pub struct DecodedRequest {
    pub inference: Inference,
    rankings: Vec<Ranking>,
}

impl DecodedRequest {
    pub fn new(inference: Inference) -> Self {
        Self { inference, rankings: Vec::new() }
    }

    /// With `classes` above 0, the answer has the output's best classes in its place.
    pub fn ask_for(&mut self, output: String, classes: Option<u64>) {
        if let Some(classes @ 1..) = classes {
            self.rankings.push(Ranking { output: self.inference.outputs.len(), classes: classes as usize });
        }
        self.inference.outputs.push(output);
    }

    /// As [`Engine::submit`].
    pub async fn submit<T, F: Future<Output = Result<T>>>(
        self,
        engine: &Engine,
        caller: &Caller,
        version: &mut Arc<Version>,
        encode: impl FnOnce(Answer) -> F,
    ) -> Result<T> {
        let Self { inference, rankings } = self;
        let rank_and_encode = |mut answer| async move {
            if !rankings.is_empty() {
                Box::pin(classify(&mut answer, rankings)).await?;
            }
            encode(answer).await
        };
        engine.submit(caller, version, inference, rank_and_encode).await
    }
}
