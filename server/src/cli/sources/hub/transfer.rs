//! Brings one file into the cache: retries, resumes and checks it.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use backon::{ExponentialBuilder, Retryable};
use millrace_engine::host;
use millrace_ir::ErrorKind;
use sha1::Sha1;
use sha2::{Digest, Sha256};
use tokio::sync::Mutex;

use super::endpoint::{Endpoint, Offer, Outage, is_page};
use crate::cli::client::http::cause;
use crate::cli::sources::hub_cache::{HubCache, PartialBlob};
use crate::cli::terminal;

const BACKOFF: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(Duration::from_millis(250)).with_max_times(5).with_jitter();

pub struct Received {
    pub blob: String,
    pub commit: Option<String>,
}

impl Received {
    /// Checks that a file is from the program's commit.
    pub fn check_commit(&self, file: &str, commit: Option<&str>) -> Result<()> {
        let unsigned = format!("the answer for {file} names no commit; is a proxy in the way?");
        ensure!(self.commit.is_some() || commit.is_none(), Outage::lasting(unsigned));
        ensure!(self.commit.as_deref() == commit, "the repository changed during the download; try again");
        Ok(())
    }
}

pub struct Transfer<'a> {
    pub endpoint: &'a Endpoint<'a>,
    pub cache: &'a HubCache,
    pub file: &'a str,
    pub is_program: bool,
    /// How long to go on trying while the download gets no further.
    pub patience: Duration,
}

/// What one attempt leaves to the next.
#[derive(Default)]
struct Progress {
    partial: Option<PartialBlob>,
    /// That of the offer which the partial blob is of.
    identity: Option<String>,
    furthest: u64,
    has_started_over: bool,
}

impl Progress {
    /// At least one byte is asked for, since an empty range is refused.
    fn resumes_at(&self, size: Option<u64>) -> io::Result<u64> {
        let Some(partial) = self.partial.as_ref().filter(|_| self.identity.is_some()) else { return Ok(0) };
        Ok(partial.file.metadata()?.len().min(size.unwrap_or(u64::MAX).saturating_sub(1)))
    }
}

impl Transfer<'_> {
    pub async fn run(&self) -> Result<Received> {
        let progress = Mutex::new(Progress::default());
        loop {
            let started = Instant::now();
            let outcome = (|| async { self.attempt(&mut *progress.lock().await).await })
                .retry(BACKOFF)
                .sleep(pause)
                .when(|error| error.downcast_ref().is_some_and(|outage: &Outage| outage.is_passing))
                .adjust(|error, backoff| {
                    let asked = error.downcast_ref().and_then(|outage: &Outage| outage.retry_after);
                    let wait = backoff.map(|backoff| asked.unwrap_or(backoff));
                    wait.filter(|&wait| wait <= self.patience.saturating_sub(started.elapsed()))
                })
                .notify(|error, wait| tracing::warn!("trying {} again in {wait:.1?}: {error:#}", self.file));
            if let Some(received) = outcome.await? {
                return Ok(received);
            }
        }
    }

    /// Gives nothing if it failed but got further than before, which earns a new round of retries.
    async fn attempt(&self, progress: &mut Progress) -> Result<Option<Received>> {
        let (file, disk) = (self.file, || self.cache.unwritable());
        let mut offer = self.endpoint.offer(file, progress.resumes_at(None).with_context(disk)?).await?;
        if let Some(hash) = offer.hash.take_if(|hash| self.cache.has_blob(hash, offer.size)) {
            return Ok(Some(Received { blob: hash, commit: offer.commit }));
        }
        if progress.identity.is_none() || progress.identity != offer.identity() {
            progress.partial = Some(self.cache.begin_blob(offer.hash.as_deref()).with_context(disk)?);
            progress.identity = offer.identity();
            // Only now is it known whether an earlier run left part of this file.
            let start = progress.resumes_at(offer.size).with_context(disk)?;
            if start != offer.start {
                drop(offer);
                offer = self.endpoint.offer(file, start).await?;
                ensure!(offer.identity() == progress.identity, Outage::passing(format!("{file} keeps changing")));
            }
        }

        let partial = progress.partial.as_ref().expect("it was begun above, or by an earlier attempt");
        if let Err(error) = self.write(&mut offer, &partial.file).await {
            let reached = partial.file.metadata().with_context(disk)?.len();
            if error.is::<Outage>() && reached > progress.furthest {
                progress.furthest = reached;
                return Ok(None);
            }
            return Err(error);
        }
        let checked = self.check(&offer, &partial.file).await;
        let partial = progress.partial.take().expect("it was just written");
        progress.identity = None;
        match checked {
            Ok(blob) => {
                self.cache.keep_blob(partial, &blob).with_context(disk)?;
                Ok(Some(Received { blob, commit: offer.commit }))
            }
            Err(error) => {
                partial.discard().with_context(disk)?;
                // The fault may lie in what was kept from before.
                if offer.start > 0 && !progress.has_started_over {
                    *progress = Progress { has_started_over: true, ..Progress::default() };
                    return Ok(None);
                }
                Err(error)
            }
        }
    }

    async fn write(&self, Offer { response, start, size, .. }: &mut Offer, mut blob: &File) -> Result<()> {
        let (file, disk) = (self.file, || self.cache.unwritable());
        blob.set_len(*start).and_then(|()| blob.seek(SeekFrom::Start(*start))).with_context(disk)?;
        let bar = terminal::progress(&format!("Downloading {file}"), *size).with_position(*start);
        let broke_off = |why: &str| {
            Outage::passing(format!("the download of {file} broke off after {} bytes: {why}", bar.position()))
        };
        while let Some(chunk) = response.chunk().await.map_err(|error| broke_off(&cause(&error)))? {
            let fits = size.is_none_or(|size| bar.position() + chunk.len() as u64 <= size);
            ensure!(fits, Outage::lasting(format!("{file} is longer than the hub said")));
            blob.write_all(&chunk).with_context(disk)?;
            bar.inc(chunk.len() as u64);
        }
        ensure!(size.is_none_or(|size| bar.position() == size), broke_off("the connection closed"));
        Ok(())
    }

    /// Gives the blob's name. The file is read back, since part of it may be from another run.
    async fn check(&self, offer: &Offer, blob: &File) -> Result<String> {
        let (file, host) = (self.file, offer.response.url().origin().ascii_serialization());
        let unreadable = || format!("cannot read the download in {}", self.cache);
        let mut head = [0; 1024];
        let head_len = blob.read_at(&mut head, 0).with_context(unreadable)?;
        let page = format!("{host} sent a web page in place of {file}; is a proxy in the way?");
        ensure!(!is_page(&head[..head_len]), Outage::lasting(page));
        // Neither a plain mirror nor a proxy names a commit, so only the content tells them apart.
        if self.is_program
            && offer.commit.is_none()
            && let Some(fault) = fault_in_program(blob).await.with_context(unreadable)?
        {
            return Err(Outage::lasting(format!("{host} sent no model for {file}: {fault}")).into());
        }

        let (hash, kind, is_sound) = match offer.hash.clone() {
            None => return hash_of::<Sha256>("", blob).with_context(unreadable),
            Some(hash) if hash.len() == 64 => {
                let is_sound = hash_of::<Sha256>("", blob).with_context(unreadable)? == hash;
                (hash, "SHA-256", is_sound)
            }
            // The hub names a small file as Git does, and some mirrors by its plain SHA-1.
            Some(hash) => {
                let git_header = format!("blob {}\0", blob.metadata().with_context(unreadable)?.len());
                let sha1 = |prefix| hash_of::<Sha1>(prefix, blob).with_context(unreadable);
                let is_sound = sha1(&git_header)? == hash || sha1("")? == hash;
                (hash, "SHA-1", is_sound)
            }
        };
        ensure!(is_sound, Outage::passing(format!("{file} arrived damaged: its {kind} is not the hub's")));
        Ok(hash)
    }
}

async fn pause(wait: Duration) {
    let _notice = terminal::notice(format_args!("The download failed; trying again in {wait:.1?}"));
    tokio::time::sleep(wait).await;
}

/// One that names external data is taken for a model, since it cannot be read without that.
async fn fault_in_program(blob: &File) -> Result<Option<millrace_ir::Error>> {
    let program = host::map_file(blob)?;
    let read = move || match millrace_formats::external_files(&program)?[..] {
        [] => millrace_formats::import(program, &Default::default()).map(drop),
        _ => Ok(()),
    };
    let outcome: millrace_ir::Result<()> = host::on_large_stack(move || Ok(read())).await?;
    Ok(outcome.err().filter(|fault| fault.kind == ErrorKind::InvalidProgram))
}

fn hash_of<H: Digest>(prefix: &str, mut file: &File) -> io::Result<String> {
    let (mut hasher, mut buffer) = (H::new_with_prefix(prefix), vec![0; 1 << 20]);
    file.rewind()?;
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect()),
            len => hasher.update(&buffer[..len]),
        }
    }
}
