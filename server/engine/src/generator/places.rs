//! Where a request's cache will be. A version has a driver for each such place: the host, a GPU, or a group of ranks.

use std::sync::{Arc, Weak};

use millrace_collectives::member::Group;
use tokio::sync::mpsc;

use super::cache::Cache;
use super::driver::{Driver, Job};
use super::stepping::Stepper;
use crate::admitted::Admitted;
use crate::cluster::SharedCache;
use crate::error::{Error, Result};
use crate::loading::Loaded;
use crate::scheduler::{Device, page_bytes};

/// A place that has a request's prefix is preferred, unless it has over so many more requests than another.
const SLACK_REQUESTS: usize = 2;

pub(super) enum Place {
    Device(Arc<Device>),
    Ranks(Arc<Group>),
}

/// A driver ends once this is dropped and its jobs are done.
struct Handle {
    /// It must not keep a group alive, which keeps the version.
    place: Weak<dyn Send + Sync>,
    intake: mpsc::UnboundedSender<Job>,
    cache: Weak<Cache>,
    /// Each of its jobs holds one.
    load: Arc<()>,
}

impl Place {
    fn identity(&self) -> Weak<dyn Send + Sync> {
        match self {
            Self::Device(device) => Arc::downgrade(device) as _,
            Self::Ranks(group) => Arc::downgrade(group) as _,
        }
    }
}

impl Admitted {
    /// How many pages one sequence could have in any place, and the flag that decides that.
    pub(super) fn max_pages(&self, steps: &Loaded) -> Result<(usize, &'static str)> {
        let scheduler = &self.dispatcher.runner.scheduler;
        let devices = scheduler.all_for_cache(steps);
        let of_device =
            |device: &&Arc<Device>| (device.max_pages(steps, self.assets.size_bytes()), device.own_ledger().flag());
        let least = devices.map(|devices| devices.iter().map(of_device).min().unwrap_or_default());
        match least {
            // Ranks are taken to be like this node, unless it could not be one. They refuse what they cannot hold.
            Err(_) | Ok((0, _)) if self.version.settings.ranks > 1 => {
                let ledger = &self.dispatcher.ledger;
                Ok(((ledger.whole_limit() / page_bytes(steps)).clamp(1, u32::MAX as usize), ledger.flag()))
            }
            least => least,
        }
    }

    /// Never empty. Among equals, the first is best.
    pub(super) async fn places(&self, steps: &Loaded) -> Result<Vec<Place>> {
        if self.version.settings.ranks > 1 {
            let groups = self.dispatcher.cluster.groups_for_cache(&self.version).await?;
            return Ok(groups.into_iter().map(Place::Ranks).collect());
        }
        let devices = self.dispatcher.runner.scheduler.all_for_cache(steps)?;
        Ok(devices.into_iter().cloned().map(Place::Device).collect())
    }

    /// Gives a job to the driver of the best place.
    pub(super) fn hand_over(&self, mut job: Job, mut places: Vec<Place>) -> Result<()> {
        let mut kept = self.version.generator.lock();
        let drivers = kept.get_or_insert_with(|| Box::new(Vec::<Handle>::new())).downcast_mut::<Vec<Handle>>();
        let drivers = drivers.expect("nothing else is kept there");
        drivers.retain(|driver| !driver.intake.is_closed());
        let find = |place: &Place| drivers.iter().find(|driver| driver.place.ptr_eq(&place.identity()));
        let place = places.swap_remove(best(&job, &Vec::from_iter(places.iter().map(find))));
        if let Some(driver) = find(&place) {
            job.load = driver.load.clone();
            match driver.intake.send(job) {
                Ok(()) => return Ok(()),
                // It has just ended, or has panicked.
                Err(refused) => job = refused.0,
            }
        }
        let driver = self.start_driver(place, &job.steps)?;
        job.load = driver.load.clone();
        driver.intake.send(job).map_err(|_| Error::panicked("generating"))?;
        drivers.push(driver);
        Ok(())
    }

    fn start_driver(&self, place: Place, steps: &Loaded) -> Result<Handle> {
        let (dispatcher, metrics, identity) = (&self.dispatcher, self.version.metrics.generation(), place.identity());
        let (cache, stepper) = match place {
            Place::Device(device) => (Cache::on_device(&device, steps, metrics)?, Stepper::local(device)),
            Place::Ranks(group) => {
                let (scheduler, count) = (&dispatcher.runner.scheduler, self.max_pages(steps)?.0 as u32);
                let device = scheduler.choose_for_cache(steps, None).unwrap_or(scheduler.cpu());
                let shared = SharedCache::new(&dispatcher.cluster, &self.version, group, count);
                (Cache::on_ranks(device, steps, count, metrics), Stepper::Ranks(shared))
            }
        };
        let ((intake, jobs), weak) = (mpsc::unbounded_channel(), Arc::downgrade(&cache));
        tokio::spawn(Driver::new(dispatcher, cache, stepper).run(jobs));
        Ok(Handle { place: identity, intake, cache: weak, load: Arc::default() })
    }
}

/// Among the places that have about the fewest requests, the one with most of the first prompt.
fn best(job: &Job, drivers: &[Option<&Handle>]) -> usize {
    let loads = Vec::from_iter(drivers.iter().map(|it| it.map_or(0, |driver| Arc::strong_count(&driver.load) - 1)));
    let most = loads.iter().min().unwrap_or(&0) + SLACK_REQUESTS;
    let known_pages = |index: usize| {
        let (cache, prompt) = (drivers[index].filter(|_| drivers.len() > 1)?.cache.upgrade()?, job.prompts.first()?);
        Some(cache.batcher.lock().known_pages(prompt.sequence(&job.owner)))
    };
    let open = (0..drivers.len()).filter(|&index| loads[index] <= most);
    open.min_by_key(|&index| (std::cmp::Reverse(known_pages(index).unwrap_or(0)), loads[index])).unwrap_or(0)
}
