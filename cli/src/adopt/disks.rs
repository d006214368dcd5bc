//! Decides what each of gpu-dev's disks starts from. Where that might not be its latest data, the
//! disk is left, and the service refuses its name until someone has looked.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use gpuslice_control::Service;
use gpuslice_control::disks::is_adopted;
use gpuslice_core::disk::{Holder, Inherited, InheritedVolume};
use gpuslice_core::reservation::DiskWish;
use gpuslice_core::time::{HOUR, Timestamp};
use gpuslice_platform::disks::records;
use gpuslice_platform::ports::{Item, Table};

use super::estate::{Estate, LastUse, Volume, disk_of};
use super::judge::{Case, FIRST_ATTEMPT, Fate};
use super::snapshots::{EXPORT, Snapshot, Snapshots};
use super::units::{Unit, leave};
use super::{CALLS_AT_ONCE, DiskKey};
use crate::row::Attributes;

/// What gpu-dev gives every disk, and how long it keeps a deleted one.
const USUAL_GIB: u32 = 1024;
const KEPT_DELETED_HOURS: u32 = 30 * 24;

pub struct Disk {
    /// The reservation whose volume it has.
    pub reservation: Option<String>,
    pub plan: Result<Inherited, String>,
}

pub struct Evidence<'a> {
    pub snapshots: Option<&'a Snapshots>,
    /// The disks of which the operator says that what the snapshots have is all there is.
    pub accepted: &'a [DiskKey],
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Theirs,
    Adopted,
    /// A disk that was made in gpuslice has the name.
    Taken,
}

/// The disks that are not adopted yet. Gives the units' boxes their disks, and leaves the waiters
/// whose disks are left.
pub async fn plan(
    service: &Service,
    estate: &Estate<'_>,
    evidence: &Evidence<'_>,
    units: &mut [Unit<'_>],
) -> Result<BTreeMap<DiskKey, Disk>> {
    let rows = service.outside.tables.scan(Table::Disks).await?;
    let rows: BTreeMap<_, _> = rows.into_iter().map(|row| (disk_of(&row), row)).collect();
    let volumes = name_volumes(service, estate, units).await?;
    let is_left_with_volume = |case: &&Case<'_>| {
        let has_volume = case.pod.is_some_and(|pod| pod.volume.is_some());
        case.is_left() && (has_volume || case.row.text("ebs_volume_id").is_some())
    };
    let mounted: BTreeSet<_> =
        units.iter().flatten().filter(is_left_with_volume).map(|it| disk_of(it.row)).collect();

    let mut keys: BTreeSet<_> = rows.keys().chain(volumes.keys()).chain(&mounted).collect();
    match evidence.snapshots {
        Some(snapshots) => {
            let is_kept = |(_, all): &(_, &Vec<Snapshot>)| !all.iter().all(is_deleted);
            keys.extend(snapshots.iter().filter(is_kept).map(|(key, _)| key));
        }
        None => keys.extend(estate.last_uses.keys()),
    }
    let standings =
        stream::iter(keys).map(async |key| anyhow::Ok((key, standing(service, key).await?)));
    let standings: Vec<_> = standings.buffered(CALLS_AT_ONCE).try_collect().await?;

    let (no_row, mut disks) = (Item::new(), BTreeMap::new());
    for (key, standing) in standings {
        let volume = volumes.get(key);
        let snapshots = evidence.snapshots.map(|all| all.get(key).map_or(&[][..], Vec::as_slice));
        let facts = Facts {
            key,
            row: rows.get(key).unwrap_or(&no_row),
            snapshots: snapshots.unwrap_or_default(),
            last_use: estate.last_uses.get(key),
        };
        let plan = match (standing, volume) {
            (Standing::Adopted, _) => continue,
            (Standing::Taken, None) if facts.newest().is_none() => continue,
            (Standing::Taken, _) => {
                Err("a new disk has its name; move that with `gpuslice disk rename`".into())
            }
            (_, Some((id, volume))) => Ok(facts.inherited(Some(wrap(id, volume)), service.now())),
            _ if mounted.contains(key) => Err("a box that is not adopted has it".into()),
            _ if snapshots.is_none() => Err(format!("give --snapshots the output of `{EXPORT}`")),
            _ => match facts.doubt().filter(|_| !evidence.accepted.contains(key)) {
                Some(doubt) => Err(format!(
                    "{doubt}. Export the snapshots again once it has a completed one, or take it as \
                     it is with --accept {}/{}",
                    key.0, key.1
                )),
                None => Ok(facts.inherited(None, service.now())),
            },
        };
        disks.insert(key.clone(), Disk { reservation: volume.map(|(id, _)| id.clone()), plan });
    }
    units.iter_mut().for_each(|unit| lend(&disks, unit));
    Ok(disks)
}

/// By disk, each with its reservation's ID. Two volumes never share a disk: one would be lost.
async fn name_volumes(
    service: &Service,
    estate: &Estate<'_>,
    units: &mut [Unit<'_>],
) -> Result<BTreeMap<DiskKey, (String, Volume)>> {
    let noted = estate.volumes.iter().map(|(id, (user, volume))| {
        ((user.clone(), volume.disk.clone()), (id.clone(), volume.clone()))
    });
    let mut volumes: BTreeMap<_, _> = noted.collect();
    let mut ids: BTreeSet<_> = volumes.values().map(|(_, volume)| volume.id.clone()).collect();
    for case in units.iter_mut().flatten() {
        let (id, mut key) = (case.id().to_owned(), disk_of(case.row));
        case.volume.take_if(|volume| !ids.insert(volume.id.clone()));
        let Some(volume) = &mut case.volume else { continue };
        if volumes.contains_key(&key) || standing(service, &key).await? != Standing::Theirs {
            key.1 = format!("{}-{}", key.1, id.chars().take(8).collect::<String>());
            volume.disk.clone_from(&key.1);
        }
        volumes.insert(key, (id, volume.clone()));
    }
    Ok(volumes)
}

async fn standing(service: &Service, (user, name): &DiskKey) -> Result<Standing> {
    Ok(if is_adopted(service, user, name).await? {
        Standing::Adopted
    } else if records::read(&*service.outside.tables, user, name).await?.is_some() {
        Standing::Taken
    } else {
        Standing::Theirs
    })
}

fn wrap(reservation: &str, Volume { id, zone, pool, .. }: &Volume) -> InheritedVolume {
    let holder = pool.clone().zip(reservation.parse().ok());
    let holder = holder.map(|(pool, id)| Holder { pool, id, attempt: FIRST_ATTEMPT });
    InheritedVolume { id: id.clone(), zone: zone.clone(), holder }
}

pub fn lend(disks: &BTreeMap<DiskKey, Disk>, unit: &mut Unit<'_>) {
    let mut awaited = None;
    for case in unit.iter_mut() {
        let Fate::Keep { reservation, .. } = &mut case.fate else { continue };
        let request = &mut reservation.request;
        let wanted = case.volume.as_ref().map(|it| &*it.disk).or(request.options.disk.name());
        let Some(name) = wanted.map(String::from) else { continue };
        match disks.get(&(request.user.clone(), name.clone())).map(|disk| &disk.plan) {
            Some(Ok(disk)) if case.volume.is_some() => {
                request.options.disk = DiskWish::Named(name);
                reservation.disk = Some(disk.mount());
            }
            Some(Err(_)) => awaited = Some(name),
            _ => {}
        }
    }
    if let Some(name) = awaited {
        leave(unit, &format!("it waits until its disk, {name}, is adopted"));
    }
}

struct Facts<'a> {
    key: &'a DiskKey,
    /// Empty if it has none: the stock client's rename moves only the snapshots.
    row: &'a Item,
    snapshots: &'a [Snapshot],
    last_use: Option<&'a LastUse>,
}

impl Facts<'_> {
    /// Newest first. Those of an earlier, deleted disk of this name are not its own.
    fn own(&self) -> impl Iterator<Item = &Snapshot> {
        self.snapshots.iter().filter(|it| self.row.flag("is_deleted") || !is_deleted(it))
    }

    fn newest(&self) -> Option<&Snapshot> {
        self.own().find(|snapshot| snapshot.state == "completed")
    }

    /// Why its newest snapshot may not be its latest data.
    fn doubt(&self) -> Option<String> {
        if let Some(unfinished) = self.own().next().filter(|first| first.state != "completed") {
            let Snapshot { snapshot_id, state, .. } = unfinished;
            return Some(format!("its latest snapshot, {snapshot_id}, is in the state {state}"));
        }
        let saved = self.newest().map(|snapshot| Timestamp::from(snapshot.start_time));
        let made = self.row.time("created_at").unwrap_or_default();
        let unsaved = |last: &&LastUse| last.launched >= made && saved < Some(last.launched);
        if let Some(LastUse { launched, volume }) = self.last_use.filter(unsaved) {
            return Some(format!(
                "it has no snapshot since it was used at {launched}, on {volume}"
            ));
        }
        let claims_data = self.row.flag("in_use")
            || self.row.flag("is_backing_up")
            || self.row.number("snapshot_count") > Some(0.0);
        (claims_data && saved.is_none() && self.row.text("clone_source_snapshot").is_none())
            .then(|| "its row says that it has data, but no snapshot has its name".into())
    }

    fn inherited(&self, volume: Option<InheritedVolume>, now: Timestamp) -> Inherited {
        let (row, newest) = (self.row, self.newest());
        let sizes = row.number("size_gb").map(|size| size as u32).filter(|size| *size > 0);
        let sizes = sizes.into_iter().chain(newest.and_then(|snapshot| snapshot.volume_size));
        let taken = |snapshot: &Snapshot| Timestamp::from(snapshot.start_time);
        let purge_at = || row.time("delete_date").unwrap_or(now + HOUR * KEPT_DELETED_HOURS);
        let snapshot = newest.map(|it| &*it.snapshot_id).or(row.text("clone_source_snapshot"));
        let listing = newest.and_then(|snapshot| snapshot.tag("snapshot_content_s3"));
        Inherited {
            user: self.key.0.clone(),
            name: self.key.1.clone(),
            size_gib: sizes.max().unwrap_or(USUAL_GIB),
            created: row.time("created_at").or(self.own().last().map(taken)).unwrap_or(now),
            last_used: row.time("last_used").or(newest.map(taken)),
            purge_at: (row.flag("is_deleted") && volume.is_none()).then(purge_at),
            snapshot: snapshot.map(String::from),
            listing: listing.or(row.text("latest_snapshot_content_s3")).map(String::from),
            volume,
        }
    }
}

fn is_deleted(snapshot: &Snapshot) -> bool {
    snapshot.tag("delete-date").is_some()
}
