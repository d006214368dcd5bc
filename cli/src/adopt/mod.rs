//! `gpuslice adopt`: takes over the reservations and disks of gpu-dev's Python backend.
//!
//! It reads all that is there, decides without writing, and only then acts. What is adopted is not
//! looked at again, so a second run does only what the first one left.

mod apply;
mod disks;
mod estate;
mod judge;
mod report;
mod snapshots;
mod units;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};
use gpuslice_control::wake::Subject;
use gpuslice_platform::aws::predecessor;

use self::disks::{Disk, Evidence};
use self::estate::Estate;
use self::judge::{Case, Fate, Judge};
use self::report::Report;
use self::units::Unit;
use crate::connect::{Deployment, connect};
use crate::output::Output;

const CALLS_AT_ONCE: usize = 8;
const DEFAULT_DISK: &str = "default";

/// A user and a disk's name.
type DiskKey = (String, String);

#[derive(clap::Args)]
pub struct Args {
    /// Make the changes; without this they are only listed
    #[arg(long)]
    apply: bool,
    /// The JSON of `aws ec2 describe-snapshots`, saved after gpu-dev's triggers were turned off
    #[arg(long, value_name = "FILE")]
    snapshots: Option<PathBuf>,
    /// Adopt this disk though its latest data may be in no snapshot of the file
    #[arg(long, value_name = "USER/DISK", value_parser = disk_key, requires = "snapshots")]
    accept: Vec<DiskKey>,
}

pub async fn run(args: Args, output: Output) -> Result<()> {
    let snapshots = args.snapshots.as_deref().map(snapshots::read).transpose()?;
    let deployment = &connect().await?;
    let old = predecessor::find(&deployment.aws, &deployment.settings).await;
    let old = old.context("cannot tell whether gpu-dev's triggers are off")?;
    let estate = Estate::read(deployment, old.longest_run).await?;

    let now = deployment.now();
    let mut units = units::gather(Judge { service: deployment, estate: &estate, now });
    let evidence = Evidence { snapshots: snapshots.as_ref(), accepted: &args.accept };
    let mut disks = disks::plan(deployment, &estate, &evidence, &mut units).await?;
    let applied = args.apply && old.triggers.is_empty();
    if applied {
        carry_out(deployment, &estate, &mut units, &mut disks).await?;
    }

    let report = Report {
        applied,
        triggers: old.triggers,
        reservations: report::reservations(&units, now),
        disks: report::disks(disks),
        stray_pods: report::stray_pods(&estate, &units),
    };
    output.show(&report, Report::describe)?;
    ensure!(report.triggers.is_empty(), "gpu-dev's triggers are still on, so nothing was changed");
    ensure!(report.left() == 0, "{} cannot be adopted yet: see LEAVE above", report.left());
    Ok(())
}

/// Boxes, then the disks that name them as holders, then the waiters that may want those disks.
/// Whatever fails is marked as left, and holds up nothing that does not depend on it.
async fn carry_out(
    deployment: &Deployment,
    estate: &Estate<'_>,
    units: &mut [Unit<'_>],
    disks: &mut BTreeMap<DiskKey, Disk>,
) -> Result<()> {
    let take_over = async |unit: &mut Unit<'_>| {
        if let Err(error) = apply::take_over(deployment, estate, unit).await {
            units::leave(unit, &format!("{error:#}"));
        }
    };
    let only_waits = |unit: &Unit<'_>| unit.iter().all(|it| !it.keeps_pod() && it.volume.is_none());
    let (mut waiters, mut boxes): (Vec<_>, Vec<_>) =
        units.iter_mut().partition(|unit| only_waits(unit));
    stream::iter(&mut boxes).for_each_concurrent(CALLS_AT_ONCE, |unit| take_over(unit)).await;
    let left = boxes.iter().flat_map(|unit| unit.iter()).filter(|case| case.is_left());
    let left: BTreeSet<_> = left.map(Case::id).collect();

    let adopt = async |disk: &mut Disk| {
        let Ok(inherited) = &disk.plan else { return };
        if disk.reservation.as_ref().is_some_and(|id| left.contains(&**id)) {
            disk.plan = Err("a box that is not adopted has it".into());
        } else if let Err(failure) = gpuslice_control::disks::adopt(deployment, inherited).await {
            disk.plan = Err(failure.to_string());
        }
    };
    stream::iter(disks.values_mut()).for_each_concurrent(CALLS_AT_ONCE, adopt).await;

    // In order, so that a pass which runs meanwhile starts nobody ahead of an earlier request.
    for unit in &mut waiters {
        disks::lend(disks, unit);
        take_over(unit).await;
    }

    let pool = |case: &Case<'_>| match &case.fate {
        Fate::Keep { pool, .. } => Some(pool.clone()),
        _ => None,
    };
    for pool in units.iter().flatten().filter_map(pool).collect::<BTreeSet<_>>() {
        let woken = deployment.wake_after(Subject::Pool(pool).after(0), Duration::ZERO).await;
        woken.context("the changes were made, and take effect with the next sweep")?;
    }
    Ok(())
}

fn disk_key(text: &str) -> Result<DiskKey, &'static str> {
    text.split_once('/').map(|(user, disk)| (user.into(), disk.into())).ok_or("write USER/DISK")
}
