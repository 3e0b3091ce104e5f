use std::collections::HashMap;
use std::sync::{Arc, LazyLock, mpsc};
use std::time::{Duration, Instant};

use millrace_collectives::member::{self, Done, Group, Hold, Host, Member, Step, Work};
use millrace_collectives::proto::Node;
use millrace_collectives::sidecar::{self, Sidecar};
use millrace_collectives::{Secret, async_trait};
use millrace_ir::{Result, Tensor, View};
use millrace_ops::collective::{Collective, Kind};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};
use tokio::task::spawn_blocking;

use crate::directory::InMemory;
use crate::network::{Weather, proxy};

/// Short, since tests wait for it to pass, and still long for a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(5);
/// Only so that a fault ends in a failure and not a hang.
const FOR_EVER: Duration = Duration::from_secs(120);

pub fn secret() -> Secret {
    Secret::new("what the test's cluster shares")
}

#[track_caller]
pub fn eventually<T>(what: &str, mut get: impl FnMut() -> Option<T>) -> T {
    let give_up = Instant::now() + FOR_EVER;
    loop {
        if let Some(got) = get() {
            return got;
        }
        assert!(Instant::now() < give_up, "it never happened that {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Dropping it stops all its tasks and closes its sockets, as a kill would.
pub struct Process(Option<Runtime>);

impl Process {
    pub fn new() -> Self {
        Self(Some(Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()))
    }

    pub fn runtime(&self) -> &Runtime {
        self.0.as_ref().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.0.take().unwrap().shutdown_timeout(Duration::from_millis(100));
    }
}

/// What one rank does in a step: a result for each request.
type Program = Arc<dyn Fn(&Arc<Step>, &[Work]) -> Vec<Result<Tensor>> + Send + Sync>;
/// A rank, and what it got.
type Report = (usize, Vec<Result<Tensor>>);
type Script = (Program, mpsc::Sender<Report>);

/// By the number that a test's requests carry as their priority.
static PROGRAMS: LazyLock<Mutex<HashMap<u64, Script>>> = LazyLock::new(Mutex::default);

fn run_rank(step: &Arc<Step>, batch: &[Work]) -> Vec<Result<Tensor>> {
    let Some((program, report)) = PROGRAMS.lock().get(&batch[0].priority).cloned() else { return Vec::new() };
    let told = |(position, result): (usize, Result<_>)| result.map_err(|error| step.fail(position, error));
    let results: Vec<_> = program(step, batch).into_iter().enumerate().map(told).collect();
    step.close();
    let results: Vec<_> = (0..).zip(results).map(|(position, result)| step.check(position).and(result)).collect();
    let _ = report.send((step.rank(), results.clone()));
    results
}

pub async fn admit(_: usize) -> Result<Hold> {
    Ok(Box::new(()))
}

struct Scripted;

#[async_trait]
impl Host for Scripted {
    async fn prepare(&self, _: &Arc<Group>, _: usize) -> Result<()> {
        Ok(())
    }

    async fn admit(&self, _: usize) -> Result<Hold> {
        Ok(Box::new(()))
    }

    fn admit_step(&self, _: usize) -> Result<Hold> {
        Ok(Box::new(()))
    }

    async fn lead(&self, group: &Arc<Group>, work: Work, _: Hold) -> Result<Done> {
        let (group, batch) = (group.clone(), [work]);
        let output = spawn_blocking(move || run_rank(&group.begin(&batch, Box::new(()))?, &batch).remove(0));
        Ok(Done { outputs: vec![output.await.unwrap()?], ..Done::default() })
    }

    async fn follow(&self, _: &Arc<Group>, step: Arc<Step>, batch: Vec<Work>, _: Result<Hold>) {
        let _ = spawn_blocking(move || run_rank(&step, &batch)).await;
    }
}

pub struct TestNode {
    /// As advertised.
    pub address: String,
    pub listen: String,
    pub sidecar: Option<Process>,
    pub server: Option<(Process, Arc<Member>)>,
}

#[derive(Default)]
pub struct Cluster {
    pub directory: Arc<InMemory>,
    pub nodes: Vec<TestNode>,
    /// If it is there, sidecars reach each other through proxies.
    pub weather: Option<Arc<Weather>>,
}

impl Cluster {
    /// Each node with so many devices, or with no server for 0. The first is the leader.
    pub fn of(devices: &[u32]) -> Self {
        Self::default().with(devices)
    }

    pub fn with(mut self, devices: &[u32]) -> Self {
        for &count in devices {
            self.add_sidecar();
            eventually("there is a leader", || self.directory.roster().lease);
            if count > 0 {
                self.start_server(self.nodes.len() - 1, count);
            }
        }
        self.await_servers(devices.iter().filter(|&&count| count > 0).count());
        self
    }

    pub fn await_servers(&self, count: usize) {
        let listed = || self.directory.roster().sidecars.iter().filter(|entry| entry.server.is_some()).count();
        eventually("every server is listed", || (listed() == count).then_some(()));
    }

    pub fn add_sidecar(&mut self) {
        let process = Process::new();
        let bind = || {
            let listener = process.runtime().block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
            (listener.local_addr().unwrap().to_string(), listener)
        };
        let (listen, listener) = bind();
        let address = self.weather.clone().map_or(listen.clone(), |weather| {
            let ((address, front), rng) =
                (bind(), fastrand::Rng::with_seed(weather.seed << 8 | self.nodes.len() as u64));
            process.runtime().spawn(proxy(front, listen.clone(), weather, rng));
            address
        });
        let config = sidecar::Config { address: address.clone(), secret: secret(), tls: None, patience: PATIENCE };
        let (sidecar, directory) = (Sidecar::new(config), self.directory.clone());
        process.runtime().spawn(async move { sidecar.run(listener, &*directory, std::future::pending::<()>()).await });
        self.nodes.push(TestNode { address, listen, sidecar: Some(process), server: None });
    }

    pub fn start_server(&mut self, node: usize, device_count: u32) {
        let (sidecar, node) = (self.nodes[node].listen.clone(), &mut self.nodes[node]);
        let own = Node { device_kind: "cpu".into(), device_count, ..Node::default() };
        let member = Arc::new(Member::new(member::Config {
            sidecar,
            secret: secret(),
            tls: None,
            node: own,
            patience: PATIENCE,
        }));
        let (process, serving) = (Process::new(), member.clone());
        process.runtime().spawn(async move { serving.serve(Arc::new(Scripted)).await });
        eventually("the server attaches", || member.check_size(1).ok());
        node.server = Some((process, member));
    }

    /// The groups that one node knows, from the oldest. Each size has its own key.
    pub fn groups(&self, node: usize, size: usize) -> Result<Vec<Arc<Group>>> {
        let (process, member) = self.nodes[node].server.as_ref().unwrap();
        let mut groups = process.runtime().block_on(member.groups(&size.to_string(), size as u32))?;
        groups.sort_by_key(|group| group.epoch());
        Ok(groups)
    }

    pub fn group(&self, node: usize, size: usize) -> Result<Arc<Group>> {
        Ok(self.groups(node, size)?.remove(0))
    }

    /// The node that is this rank.
    pub fn holder(&self, group: &Group, rank: usize) -> usize {
        self.nodes.iter().position(|node| node.address == group.node(rank)).unwrap()
    }

    pub fn sent_bytes(&self) -> Vec<u64> {
        self.nodes.iter().filter_map(|node| Some(node.server.as_ref()?.1.sent_bytes())).collect()
    }

    /// The group as its rank 0 knows it.
    pub fn led(&self, size: usize) -> Arc<Group> {
        let any = self.nodes.iter().position(|node| node.server.is_some()).unwrap();
        // The leader may hear of a server just after it is listed.
        eventually("rank 0 knows the group", || {
            let group = self.group(any, size).ok()?;
            self.groups(self.holder(&group, 0), size).ok()?.into_iter().find(|it| it.epoch() == group.epoch())
        })
    }

    /// Sends a request in at a node, as a server does.
    pub fn ask(&self, node: usize, size: usize, work: &Work) -> Result<Option<Tensor>> {
        let (group, (process, _)) = (self.group(node, size)?, self.nodes[node].server.as_ref().unwrap());
        Ok(process.runtime().block_on(group.pass_on(work, admit))?.map(|mut done| done.outputs.remove(0)))
    }
}

/// A request that runs `program`, and where each rank reports its results.
pub fn work(
    program: impl Fn(&Arc<Step>, &[Work]) -> Vec<Result<Tensor>> + Send + Sync + 'static,
) -> (Work, mpsc::Receiver<Report>) {
    let (priority, (report, reports)) = (fastrand::u64(..), mpsc::channel());
    PROGRAMS.lock().insert(priority, (Arc::new(program), report));
    (Work { priority, timeout: FOR_EVER, ..Work::default() }, reports)
}

/// Runs one step of so many requests, and gives the results by rank and then by request.
pub fn run_batch(
    group: &Arc<Group>,
    requests: usize,
    program: impl Fn(&Arc<Step>) -> Vec<Result<Tensor>> + Send + Sync + 'static,
) -> Vec<Vec<Result<Tensor>>> {
    let (work, reports) = work(move |step, _| program(step));
    let batch = vec![work; requests];
    run_rank(&group.begin(&batch, Box::new(())).unwrap(), &batch);
    let mut results: Vec<_> = (0..group.size()).map(|_| reports.recv_timeout(FOR_EVER).unwrap()).collect();
    results.sort_by_key(|(rank, _)| *rank);
    results.into_iter().map(|(_, results)| results).collect()
}

/// Runs one request, and gives its result by rank.
pub fn run(
    group: &Arc<Group>,
    program: impl Fn(&Arc<Step>) -> Result<Tensor> + Send + Sync + 'static,
) -> Vec<Result<Tensor>> {
    run_batch(group, 1, move |step| vec![program(step)]).into_iter().flatten().collect()
}

/// One request's collective on a vector.
pub fn exchange(step: &Arc<Step>, position: usize, kind: Kind, operand: View<'_>) -> Result<Tensor> {
    let len = match kind {
        Kind::AllGather { .. } => operand.len() * step.group().size(),
        Kind::ReduceScatter { .. } => operand.len() / step.group().size(),
        _ => operand.len(),
    };
    let mut result = vec![0xAA; len * operand.dtype.size()];
    step.seat(position).exchange(Collective { instance: 0, kind }, operand, &mut result)?;
    Tensor::from_bytes(operand.dtype, vec![len], result.into())
}
