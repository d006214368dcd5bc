//! Runs many seeds of the fault simulation, or replays one step by step.

use std::collections::BTreeMap;
use std::process::ExitCode;

use clap::Parser;
use gpuslice_faults::{Mode, run};

#[derive(Parser)]
struct Args {
    /// How many seeds to run
    #[arg(long, default_value_t = 1000)]
    seeds: u64,
    /// The first of them
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// Run this seed alone, and print each step
    #[arg(long, conflicts_with_all = ["seeds", "from"])]
    replay: Option<u64>,
    /// Take the version condition off every commit, to see the checks catch it
    #[arg(long)]
    without_version_condition: bool,
}

fn main() -> ExitCode {
    let Args { seeds, from, replay, without_version_condition } = Args::parse();
    let mode = Mode { narrate: replay.is_some(), without_version_condition, ..Mode::default() };
    let (mut totals, mut passed, mut failed) = (BTreeMap::<String, u64>::new(), 0, 0);
    for seed in replay.map_or(from..from + seeds, |seed| seed..seed + 1) {
        match run(seed, mode) {
            Ok(summary) => {
                passed += 1;
                let counts =
                    summary.counts.into_iter().map(|(what, count)| (what.to_owned(), count));
                let outcomes = summary
                    .outcomes
                    .into_iter()
                    .map(|(status, count)| (format!("reservation {status}"), count));
                counts
                    .chain(outcomes)
                    .for_each(|(what, count)| *totals.entry(what).or_default() += count);
            }
            Err(violation) => {
                failed += 1;
                println!("seed {seed} {violation}");
            }
        }
    }
    totals.iter().for_each(|(what, count)| println!("{count:>12}  {what}"));
    println!("{passed} seeds held, {failed} did not");
    if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
