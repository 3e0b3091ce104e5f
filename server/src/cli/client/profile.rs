//! The tables of `millrace bench --profile`.

use std::collections::BTreeMap;

use super::bench::percentile;
use crate::api::{Profile, ProfiledStep};
use crate::cli::terminal::{line, list, milliseconds, table};

/// Each step's median time over many profiles of one request.
#[derive(Default)]
pub struct Median {
    first: Option<Profile>,
    /// Of the run, and then of each step.
    seconds: Vec<Vec<f64>>,
}

impl Median {
    pub fn add(&mut self, profile: Profile) {
        let same = |(a, b): (&ProfiledStep, &ProfiledStep)| a.nodes == b.nodes;
        let (Profile { run_seconds, steps }, first) = (&profile, self.first.as_ref().unwrap_or(&profile));
        // A program that draws random numbers may take other branches, and those runs are left out.
        if steps.len() == first.steps.len() && steps.iter().zip(&first.steps).all(same) {
            self.seconds.resize(1 + steps.len(), Vec::new());
            let times = [*run_seconds].into_iter().chain(steps.iter().map(|step| step.seconds));
            self.seconds.iter_mut().zip(times).for_each(|(samples, seconds)| samples.push(seconds));
        }
        self.first.get_or_insert(profile);
    }

    pub fn finish(mut self) -> Option<Profile> {
        let mut profile = self.first?;
        let times =
            [&mut profile.run_seconds].into_iter().chain(profile.steps.iter_mut().map(|step| &mut step.seconds));
        times.zip(&mut self.seconds).for_each(|(seconds, samples)| *seconds = percentile(samples, 50));
        Some(profile)
    }
}

#[derive(Clone, Copy, Default)]
struct Sum {
    steps: usize,
    seconds: f64,
    operations: f64,
    bytes: f64,
}

impl Sum {
    fn plus(self, step: &ProfiledStep) -> Self {
        Self {
            steps: self.steps + 1,
            seconds: self.seconds + step.seconds,
            operations: self.operations + step.operations as f64,
            bytes: self.bytes + step.bytes as f64,
        }
    }

    /// Time, share, GFLOP/s and GB/s.
    fn cells(self, whole: Self) -> [String; 4] {
        let rate = |count: f64| match count / self.seconds / 1e9 {
            rate if rate.is_normal() => format!("{rate:.1}"),
            _ => "-".into(),
        };
        let share = format!("{:.1}%", 100.0 * self.seconds / whole.seconds.max(f64::MIN_POSITIVE));
        [milliseconds(self.seconds), share, rate(self.operations), rate(self.bytes)]
    }
}

pub fn describe(profile: &Profile) -> String {
    let whole = profile.steps.iter().fold(Sum::default(), Sum::plus);
    let steps = profile.steps.iter().map(|step| {
        let [time, share, flops, bytes] = Sum::default().plus(step).cells(whole);
        let runs = if step.runs > 1 { format!(" ({} runs)", step.runs) } else { String::new() };
        let operator = format!("{}{}{runs}", "  ".repeat(step.depth.min(8)), step.op);
        let shapes: Vec<_> = step.shapes.iter().take(2).map(|shape| format!("{shape:?}").replace(' ', "")).collect();
        [operator, time, share, flops, bytes, shapes.join(" "), list(&step.nodes, 1)]
    });
    let steps = table(["STEP", ">ms", ">SHARE", ">GFLOP/s", ">GB/s", "OPERANDS", "NODES"], steps);

    let mut by_operator = BTreeMap::<&str, Sum>::new();
    for step in &profile.steps {
        let sum = by_operator.entry(&step.op).or_default();
        *sum = sum.plus(step);
    }
    let mut by_operator: Vec<_> = by_operator.into_iter().collect();
    by_operator.sort_by(|a, b| b.1.seconds.total_cmp(&a.1.seconds));
    let sums = by_operator.into_iter().chain([("all steps", whole)]).map(|(operator, sum)| {
        let [time, share, flops, bytes] = sum.cells(whole);
        [operator.into(), sum.steps.to_string(), time, share, flops, bytes]
    });
    let sums = table(["OPERATOR", ">STEPS", ">ms", ">SHARE", ">GFLOP/s", ">GB/s"], sums);
    let run = milliseconds(profile.run_seconds);
    format!("\n{steps}\n{sums}\n")
        + &line(format!("Times are medians. A whole run took {run} ms. Steps on a GPU are not listed."))
}
