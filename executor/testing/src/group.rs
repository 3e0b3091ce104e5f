//! Ranks on threads, with collectives done the plain way.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex};

use millrace_compiler::{Options, compile};
use millrace_cpu::{Cpu, CpuTarget};
use millrace_ir::{Error, Plan, Program, Result, Tensor, View};
use millrace_ops::collective::{Collective, Group, Kind};
use millrace_runtime::{Model, Prepared, Request, Workspace};

use crate::request;

#[derive(Debug, Default)]
struct Log {
    calls: Vec<(Collective, Tensor)>,
    has_ended: bool,
}

#[derive(Debug)]
struct Member {
    rank: usize,
    /// By rank.
    logs: Arc<(Mutex<Vec<Log>>, Condvar)>,
}

impl Member {
    fn write(&self, change: impl FnOnce(&mut Log)) {
        change(&mut self.logs.0.lock().unwrap()[self.rank]);
        self.logs.1.notify_all();
    }
}

impl Group for Member {
    fn exchange(&self, collective: Collective, operand: View<'_>, result: &mut [u8]) -> Result<()> {
        self.write(|log| log.calls.push((collective, operand.to_tensor())));
        let logs = self.logs.0.lock().unwrap();
        let turn = logs[self.rank].calls.len() - 1;
        let is_behind = |log: &Log| log.calls.len() <= turn && !log.has_ended;
        let logs = self.logs.1.wait_while(logs, |logs| logs.iter().any(is_behind)).unwrap();
        let mut operands = Vec::new();
        for log in logs.iter() {
            let (theirs, tensor) = log.calls.get(turn).ok_or_else(|| Error::invalid("a rank has left"))?;
            if (*theirs, tensor.dtype(), tensor.shape()) != (collective, operand.dtype, operand.shape) {
                return Err(Error::invalid("the ranks disagree"));
            }
            operands.push(tensor.view().bytes());
        }
        let share = |bytes: &[u8]| bytes[self.rank * bytes.len() / logs.len()..][..bytes.len() / logs.len()].to_vec();
        let mut total = operands[0].to_vec();
        if let Some(reduction) = collective.kind.reduction() {
            operands[1..].iter().for_each(|more| reduction.apply(operand.dtype, &mut total, more));
        }
        result.copy_from_slice(&match collective.kind {
            Kind::AllReduce { .. } => total,
            Kind::ReduceScatter { .. } => share(&total),
            Kind::AllGather { .. } => operands.concat(),
            Kind::AllToAll { .. } => operands.into_iter().flat_map(share).collect(),
            Kind::Broadcast { root } => operands[root].to_vec(),
        });
        Ok(())
    }
}

/// A program loaded on each of its ranks.
pub struct Ranks(pub Vec<Model>);

impl Ranks {
    pub fn load(program: &Program, ranks: u32, options: &Options) -> Result<Self> {
        let load = |rank| {
            let plan = compile(program, &Options { rank, ranks, ..options.clone() }, &CpuTarget)?;
            Prepared::new(Arc::new(Plan::from_bytes(&plan.to_bytes())?), &Cpu::new(1))?.load_in_memory(program)
        };
        (0..ranks).map(load).collect::<Result<_>>().map(Self)
    }

    /// Each rank's answer, and the collectives that rank 0 issued.
    pub fn run(&self, inputs: &[(&str, Tensor)], outputs: &[&str]) -> (Vec<Result<Vec<Tensor>>>, Vec<Collective>) {
        self.run_each(|_, model| request(model, inputs, outputs))
    }

    /// As [`Self::run`], with a request that is made for each rank.
    pub fn run_each(
        &self,
        request: impl Fn(usize, &Model) -> Result<Request> + Sync,
    ) -> (Vec<Result<Vec<Tensor>>>, Vec<Collective>) {
        let logs = Arc::new((Mutex::new(self.0.iter().map(|_| Log::default()).collect::<Vec<_>>()), Condvar::new()));
        let run = |rank, model| {
            let member = Arc::new(Member { rank, logs: logs.clone() });
            let mut answer = None;
            let run = || match request(rank, model) {
                Ok(mut request) => {
                    request.control = request.control.with_group(member.clone());
                    model.run(&mut Workspace::new(1 << 30), &[request], &mut |_, results| answer = Some(results));
                }
                Err(refusal) => answer = Some(Err(refusal)),
            };
            // After a refusal or a panic too, or the other ranks would wait for ever.
            let _ = catch_unwind(AssertUnwindSafe(run));
            member.write(|log| log.has_ended = true);
            answer.expect("never answered")
        };
        let answers = std::thread::scope(|scope| {
            let threads = self.0.iter().enumerate().map(|(rank, model)| scope.spawn(move || run(rank, model)));
            threads.collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        (answers, logs.0.lock().unwrap()[0].calls.iter().map(|call| call.0).collect())
    }
}
