//! Tries each GPU against the CPU before it takes work, so that an untried kernel or library gives no wrong answer.
//!
//! Each of the [`cases`] is compiled and run as a model is. All their kernels are one NVRTC program.

mod cases;
mod kept;
mod programs;
#[cfg(test)]
mod tests;
mod trial;

use std::path::Path;
use std::thread;

use millrace_cpu::Cpu;
use millrace_cuda::driver::{CubinCache, Pool};
use millrace_ir::{Error, Result};

use self::cases::CASES;
use self::kept::KeptCubins;
use self::trial::{Installed, Trial};

/// How one GPU did in one check.
pub struct Verdict {
    /// Such as `cuda:0`.
    pub gpu: String,
    pub check: String,
    pub outcome: Result<(), String>,
}

/// The GPUs that pass every check, or why there are none, and all the verdicts.
///
/// The limit is as for [`Pool::open`]. With a `folder`, the checks' kernels are kept there for the next start.
pub fn open_gpus(memory_limit: Option<usize>, folder: Option<&Path>) -> (Result<Pool, String>, Vec<Verdict>) {
    let pool = match Pool::open(memory_limit) {
        Ok(pool) => pool,
        Err(reason) => return (Err(reason), Vec::new()),
    };
    let cpu = Cpu::new(1);
    let trials = CASES.iter().map(|case| Trial::new(case, &cpu).map_err(|error| error.within(case.title())));
    let trials = match trials.collect::<Result<Vec<_>>>() {
        Ok(trials) => trials,
        Err(error) => return (Err(format!("the GPUs cannot be checked: {error}")), Vec::new()),
    };
    let cubins = KeptCubins::new(folder);
    let verdicts = pool.try_out(|| check_all(&pool, &cpu, &trials, &cubins));
    cubins.delete_unused();

    // The first failure is enough for a log, and may have caused the others.
    let mut reasons = Vec::new();
    let pool = pool.keeping(|gpu| {
        let mut own = verdicts.iter().filter(|verdict| verdict.gpu == gpu.label());
        let Some((check, cause)) = own.find_map(|it| Some((&it.check, it.outcome.as_ref().err()?))) else {
            return true;
        };
        reasons.push(format!("{} ({}) failed the check of {check}: {cause}", gpu.label(), gpu.name()));
        false
    });
    if pool.is_some() {
        reasons.iter().for_each(|reason| tracing::error!("GPU {reason}; it will not be used"));
    }
    (pool.ok_or_else(|| format!("no GPU gives right answers; {}", reasons.join("; "))), verdicts)
}

/// The GPUs run side by side, since the libraries take long to start on each.
fn check_all(pool: &Pool, cpu: &Cpu, trials: &[Trial], cubins: &dyn CubinCache) -> Vec<Verdict> {
    let verdict = |gpu: usize, check: String, outcome: Result<()>| Verdict {
        gpu: pool.gpus()[gpu].label().into(),
        check,
        outcome: outcome.map_err(|error| error.message),
    };
    let check = |gpu: usize, installed: Result<Vec<Installed>>| match installed {
        Ok(installed) => {
            let outcomes = trials.iter().zip(installed).map(|(trial, it)| (trial, trial.run(pool, gpu, &it)));
            outcomes.map(|(trial, outcome)| verdict(gpu, trial.case.title(), outcome)).collect()
        }
        Err(error) => vec![verdict(gpu, "compiling and loading kernels".into(), Err(error))],
    };
    thread::scope(|scope| {
        let start = |gpu| {
            let (installed, check) = (trial::install(trials, pool, gpu, cpu, cubins), &check);
            thread::Builder::new().name("self-check".into()).spawn_scoped(scope, move || check(gpu, installed))
        };
        let threads: Vec<_> = (0..pool.gpus().len()).map(start).collect();
        let ends = threads.into_iter().map(|thread| thread.ok().and_then(|thread| thread.join().ok()));
        let broken = |gpu| vec![verdict(gpu, "running".into(), Err(Error::internal("its thread did not finish")))];
        ends.enumerate().flat_map(|(gpu, verdicts)| verdicts.unwrap_or_else(|| broken(gpu))).collect()
    })
}
