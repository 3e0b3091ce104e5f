//! Requests of a picture or a sound for a model's task.

use anyhow::Result;
use bytes::Bytes;
use millrace_checkpoints::{Medium, Task};
use reqwest::multipart::{Form, Part};

use super::{Client, Reply, Target};
use crate::api::{VersionInfo, route_of};

pub struct MediaRequest<'a> {
    pub model: &'a Target,
    pub task: Task,
    pub medium: Medium,
    pub file: Bytes,
    /// The other parts of a sound's form.
    pub fields: Vec<(&'static str, String)>,
}

impl<'a> MediaRequest<'a> {
    /// None unless the version takes pictures or sound.
    pub fn new(model: &'a Target, version: &VersionInfo, file: Bytes) -> Option<Self> {
        let (task, medium) = version.task.zip(version.takes).filter(|(_, medium)| !medium.is_text())?;
        Some(Self { model, task, medium, file, fields: Vec::new() })
    }

    pub async fn send(&self, client: &Client) -> Result<Reply> {
        let model = self.model.in_a_body();
        let request = client.http.post(client.path(&route_of(self.task, self.medium, &model)));
        if self.medium == Medium::Picture {
            return client.send(request.body(self.file.clone())).await;
        }
        let form = self
            .fields
            .iter()
            .cloned()
            .fold(Form::new().text("model", model), |form, (name, text)| form.text(name, text));
        // The server tells a file by its content.
        let file = Part::stream_with_length(self.file.clone(), self.file.len() as u64).file_name("sound");
        client.send(request.multipart(form.part("file", file))).await
    }
}
