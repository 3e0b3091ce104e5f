//! What the leader decides: groups, instances and step ids. It keeps them in memory, under its term.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::watch;
use tonic::Status;

use super::placement::{is_whole, place};
use crate::instance::{BROADCAST, disagreement};
use crate::proto::{
    CompleteGroupRequest, CompleteInstanceRequest, CompleteInstanceResponse, FindGroupRequest, GetStepSequenceRequest,
    Group, GroupId, Instance, Presence,
};

/// A group that nobody asks about goes on serving without its record, and is taken up again from whoever next asks.
const RECORD_LIFE: Duration = Duration::from_secs(60 * 60);

pub struct Leader {
    patience: Duration,
    book: Mutex<Book>,
}

#[derive(Default)]
struct Book {
    term: u32,
    epochs: u32,
    /// By key, groups that share no device, and when they were last asked for.
    groups: HashMap<String, (Vec<Arc<Record>>, Instant)>,
}

/// A key's groups.
pub struct Found {
    pub all: Vec<Arc<Record>>,
    /// Those whose members have yet to be invited.
    pub new: Vec<Arc<Record>>,
}

/// By step and instance key, until every rank has declared it.
type Instances = HashMap<(u64, u32), Arc<Gathering<CompleteInstanceRequest>>>;

/// One epoch of a group.
pub struct Record {
    pub group: Group,
    joined: Gathering<()>,
    instances: Mutex<Instances>,
    first_steps: Mutex<HashMap<String, u64>>,
}

/// When it is dropped, forgets the instances that no call waits for. A cancelled call runs nothing else.
struct InstanceGuard<'a>(&'a Record);

impl Drop for InstanceGuard<'_> {
    fn drop(&mut self) {
        self.0.instances.lock().retain(|_, gathering| Arc::strong_count(gathering) > 1);
    }
}

/// Something from each rank, or the first error (C11).
struct Gathering<T>(watch::Sender<Result<Vec<Option<T>>, Status>>);

impl<T: Clone> Gathering<T> {
    fn new(size: usize) -> Self {
        Self(watch::Sender::new(Ok(vec![None; size])))
    }

    fn add(&self, rank: usize, item: T) {
        self.0.send_modify(|items| _ = items.as_mut().map(|items| items[rank] = Some(item)));
    }

    fn fail(&self, error: Status) {
        self.0.send_if_modified(|items| items.is_ok() && std::mem::replace(items, Err(error)).is_ok());
    }

    async fn all(&self, group: &Group, patience: Duration, verb: &str) -> Result<Vec<T>, Status> {
        let mut items = self.0.subscribe();
        let is_over = |items: &Result<Vec<Option<T>>, _>| items.iter().flatten().all(Option::is_some);
        let _ = tokio::time::timeout(patience, items.wait_for(is_over)).await;
        let items = self.0.borrow().clone()?;
        let missing = group.name_ranks((0..items.len()).filter(|&rank| items[rank].is_none()));
        items.into_iter().collect::<Option<_>>().ok_or_else(|| {
            let error = Status::deadline_exceeded(format!("{missing} did not {verb} within {patience:?}"));
            self.fail(error.clone());
            error
        })
    }
}

impl Record {
    fn new(group: Group) -> Arc<Self> {
        let joined = Gathering::new(group.devices.len());
        Arc::new(Self { group, joined, instances: Mutex::default(), first_steps: Mutex::default() })
    }

    /// Ends the epoch, and wakes all who wait in it.
    pub fn abort(&self, error: Status) {
        self.joined.fail(error.clone());
        self.instances.lock().drain().for_each(|(_, instance)| instance.fail(error.clone()));
    }
}

impl Leader {
    pub fn new(patience: Duration) -> Self {
        Self { patience, book: Mutex::default() }
    }

    /// The key's groups: those that are whole, and as many more as there is room for. It fails if there is none.
    ///
    /// Only making one needs the lease: `may_form` is false when that may have expired.
    pub fn find(
        &self,
        FindGroupRequest { key, size, ended, known }: &FindGroupRequest,
        term: u32,
        may_form: bool,
        presences: &[Presence],
    ) -> Result<Found, Status> {
        let mut book = self.book.lock();
        if book.term != term {
            *book = Book { term, ..Book::default() };
        }
        if *size == 0 {
            return Err(Status::invalid_argument("a group cannot be empty"));
        }
        let Book { epochs, groups, .. } = &mut *book;
        groups.retain(|_, (all, asked)| !all.is_empty() && asked.elapsed() < RECORD_LIFE);
        let (all, asked) = groups.entry(key.clone()).or_insert((Vec::new(), Instant::now()));
        all.iter().map(|record| &record.group).chain(known).try_for_each(|group| check_size(group, *size))?;
        *asked = Instant::now();

        let is_live = |group: &Group| !ended.contains(&group.id().epoch) && is_whole(group, presences);
        for record in all.extract_if(.., |record| record.joined.0.borrow().is_err() || !is_live(&record.group)) {
            record.abort(Status::unavailable("the group has lost a member"));
        }
        for group in known.iter().filter(|group| is_live(group)) {
            if !all.iter().any(|record| record.group.overlaps(group)) {
                let record = Record::new(group.clone());
                (0..group.devices.len()).for_each(|rank| record.joined.add(rank, ()));
                all.push(record);
            }
        }

        let before = all.len();
        let why_no_more = loop {
            if !may_form {
                break Status::unavailable("the leader has not been able to renew its lease in the database");
            }
            let id = GroupId { key: key.clone(), epoch: u64::from(term) << 32 | u64::from(*epochs + 1) };
            match place(id, *size as usize, presences, all.iter().map(|record| &record.group)) {
                Ok(group) => all.push(Record::new(group)),
                Err(why) => break Status::resource_exhausted(why),
            }
            *epochs += 1;
        };
        if all.is_empty() { Err(why_no_more) } else { Ok(Found { all: all.clone(), new: all[before..].to_vec() }) }
    }

    pub async fn formed(&self, record: &Record) -> Result<Group, Status> {
        record.joined.all(&record.group, self.patience, "join").await.map(|_| record.group.clone())
    }

    /// Refuses an epoch that is over.
    fn record(&self, id: Option<&GroupId>) -> Result<Arc<Record>, Status> {
        let (id, book) = (id.cloned().unwrap_or_default(), self.book.lock());
        let current = book.groups.get(&id.key).and_then(|(all, _)| all.iter().find(|record| record.group.id() == id));
        let late = || Status::aborted(format!("epoch {} of group {:?} is over", id.epoch, id.key));
        current.cloned().ok_or_else(late)
    }

    /// A stray is refused before it changes anything (C14).
    pub async fn complete_group(&self, request: CompleteGroupRequest) -> Result<Group, Status> {
        let record = self.record(request.group.as_ref())?;
        let group = &record.group;
        check_size(group, request.size)?;
        if request.device_kind != group.device_kind {
            let (ours, theirs) = (&group.device_kind, &request.device_kind);
            return Err(Status::invalid_argument(format!("the group's devices are {ours:?}, not {theirs:?}")));
        }
        let ranks = request.devices.iter().map(|device| {
            let (index, address) = (device.index, device.node().address);
            let stray = || format!("the group is full without device {index} of {address}, or that has restarted");
            group.devices.iter().position(|it| it == device).ok_or_else(|| Status::invalid_argument(stray()))
        });
        ranks.collect::<Result<Vec<_>, _>>()?.into_iter().for_each(|rank| record.joined.add(rank, ()));
        self.formed(&record).await
    }

    pub async fn complete_instance(
        &self,
        request: CompleteInstanceRequest,
    ) -> Result<CompleteInstanceResponse, Status> {
        let record = self.record(request.group.as_ref())?;
        let (size, rank) = (self.formed(&record).await?.devices.len(), request.rank as usize);
        let Some(instance) = request.instance.as_ref().filter(|_| rank < size) else {
            return Err(Status::invalid_argument(format!("expected an instance, and a rank below {size}")));
        };
        let key = (request.step, instance.key);
        // Declared first, so that it is dropped after this call's hold on the gathering.
        let _guard = InstanceGuard(&record);
        let gathering = record.instances.lock().entry(key).or_insert_with(|| Arc::new(Gathering::new(size))).clone();
        gathering.add(rank, request);
        let declared = gathering.all(&record.group, self.patience, "reach the collective").await;
        record.instances.lock().retain(|_, other| !Arc::ptr_eq(other, &gathering));
        resolve(&declared?).map_err(Status::invalid_argument)
    }

    /// Rank 0 counts on from these, so a warm step asks for nothing (C7).
    pub fn step_sequence(&self, request: GetStepSequenceRequest) -> Result<Vec<u64>, Status> {
        let record = self.record(request.group.as_ref())?;
        let mut first_steps = record.first_steps.lock();
        let first = |key| *first_steps.entry(key).or_insert_with(|| fastrand::u64(1..1 << 56));
        Ok(request.graph_keys.into_iter().map(first).collect())
    }
}

fn check_size(group: &Group, size: u32) -> Result<(), Status> {
    let ours = group.devices.len();
    let wrong = || Status::invalid_argument(format!("the group's size is {ours}, not {size}"));
    (ours == size as usize).then_some(()).ok_or_else(wrong)
}

/// All ranks must declare a collective alike, and exactly one is a broadcast's source.
fn resolve(declared: &[CompleteInstanceRequest]) -> Result<CompleteInstanceResponse, String> {
    let ranks: Vec<(&Instance, _)> =
        declared.iter().filter_map(|it| Some((it.instance.as_ref()?, &it.shape[..]))).collect();
    disagreement(&ranks).map_or(Ok(()), Err)?;
    let mut sources = declared.iter().filter_map(|it| Some((it.rank, it.source.clone()?)));
    match (sources.next(), sources.next()) {
        _ if ranks[0].0.kind != BROADCAST => Ok(CompleteInstanceResponse::default()),
        (Some((source_rank, source)), None) => Ok(CompleteInstanceResponse { source_rank, source }),
        (Some((one, _)), Some((other, _))) => Err(format!("ranks {one} and {other} are both the broadcast's source")),
        (None, _) => Err("no rank is the broadcast's source".into()),
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::proto::Device;

    #[tokio::test]
    async fn an_instance_is_forgotten_when_its_last_call_is_cancelled() {
        let (leader, id) = (Leader::new(crate::PATIENCE), Some(GroupId::default()));
        let record = Record::new(Group { id: id.clone(), devices: vec![Device::default(); 3], ..Group::default() });
        (0..3).for_each(|rank| record.joined.add(rank, ()));
        leader.book.lock().groups.insert(String::new(), (vec![record.clone()], Instant::now()));
        let [first, second] = [0, 1].map(|rank| {
            let (group, instance) = (id.clone(), Some(Instance::default()));
            let request = CompleteInstanceRequest { group, rank, instance, ..CompleteInstanceRequest::default() };
            let mut call = Box::pin(leader.complete_instance(request));
            assert!(call.as_mut().now_or_never().is_none());
            call
        });
        drop(first);
        assert_eq!(record.instances.lock().len(), 1);
        drop(second);
        assert!(record.instances.lock().is_empty());
    }
}
