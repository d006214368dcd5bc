//! The pool's side: which of those who could start can have their disks.
//!
//! Only the disks of those about to start, and of those who wait for a disk, are read. So a long
//! queue costs nothing here.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::join_all;
use gpuslice_core::disk::{Access, Disk, Hold, Holder, Tenure};
use gpuslice_core::id::ReservationId;
use gpuslice_core::ledger::{Ledger, place_of};
use gpuslice_core::lifecycle::schedule::{Deferred, Scene};
use gpuslice_core::reservation::{DiskWish, Ending, Request, Reservation, State};
use gpuslice_core::time::{SECOND, Timestamp};
use gpuslice_platform::disks::records;
use gpuslice_platform::ports::{Fault, Result, Write};
use gpuslice_platform::store::Snapshot;

use super::{Found, not_adopted};
use crate::Service;
use crate::commit::Extras;
use crate::wake::Subject;

const RETRY_UNREADABLE: Duration = SECOND.saturating_mul(5);

/// A user and a disk's name.
type Wanted = (String, String);

/// Lifts or renews the holds of those who wait for their disks.
pub(crate) async fn review_holds(service: &Service, ledger: &mut Ledger) {
    let held = ledger.reservations.values().filter(|waiter| waiter.hold().is_some());
    let held: Vec<_> = held.map(|waiter| waiter.request.clone()).collect();
    let mut lender = Lender { service, found: BTreeMap::new() };
    lender.read(&held, ledger).await;
    let now = service.now();
    for request in held {
        let hold = match lender.access(&request, now) {
            Access::Later(hold) => Some(hold),
            Access::Free | Access::Denied { .. } => None,
        };
        ledger.hold(&request.id, hold, now);
    }
}

/// As [`Ledger::schedule`], with each disk locked along with its claim. A plan that starts someone
/// who must wait for a disk, or cannot have one that they named, is made again.
pub(crate) async fn schedule(
    service: &Service,
    ledger: &mut Ledger,
    scene: &Scene<'_>,
    extras: &mut Extras,
) -> Vec<Deferred> {
    if !ledger.reservations.values().any(Reservation::seeks_disk) {
        return ledger.schedule(scene);
    }
    let mut lender = Lender { service, found: BTreeMap::new() };
    loop {
        let mut planned = ledger.clone();
        let deferred = planned.schedule(scene);
        let starts = |seeker: &&Reservation| {
            seeker.seeks_disk() && planned.reservations[seeker.id()].attempt > seeker.attempt
        };
        let mut starters: Vec<_> = ledger.reservations.values().filter(starts).collect();
        starters.sort_by_key(|starter| place_of(&[starter]));
        let starters: Vec<_> = starters.iter().map(|starter| starter.request.clone()).collect();
        lender.read(&starters, ledger).await;
        if let Some(locks) = lender.lend(&starters, &mut planned, ledger, scene) {
            for (id, writes) in locks {
                extras.bound.entry(id).or_default().extend(writes);
            }
            *ledger = planned;
            return deferred;
        }
    }
}

/// Each round reads afresh, so a lock whose condition has failed is never tried again.
struct Lender<'a> {
    service: &'a Service,
    found: BTreeMap<Wanted, Result<Found>>,
}

impl Lender<'_> {
    /// The locks that `planned` needs; or none, having held back or ended someone in `ledger`.
    fn lend(
        &self,
        starters: &[Request],
        planned: &mut Ledger,
        ledger: &mut Ledger,
        scene: &Scene<'_>,
    ) -> Option<Vec<(ReservationId, Vec<Write>)>> {
        let (pool, now) = (&scene.machine.name, scene.now);
        let (mut locks, mut lent) = (Vec::new(), BTreeMap::<Wanted, Disk>::new());
        let mut plan_stands = true;
        for request in starters {
            let (id, wish, key) =
                (&request.id, &request.options.disk, wanted(request).expect("it seeks a disk"));
            let starter = planned.reservations.get_mut(id).expect("a plan removes nobody");
            let access = lent.get(&key).map(|disk| disk.access(wish, now));
            match access.unwrap_or_else(|| self.access(request, now)) {
                Access::Free => {
                    let (stored, mut disk) = match &self.found[&key] {
                        Ok(Found::Ours(stored, disk)) => (Some(&**stored), (**disk).clone()),
                        _ => (None, Disk::new(&key.0, &key.1, self.service.settings.disk_gib, now)),
                    };
                    let holder =
                        Holder { pool: pool.clone(), id: id.clone(), attempt: starter.attempt };
                    starter.disk = Some(disk.lend(holder, now));
                    if let Some(at) = disk.rolled_back_at {
                        let name = &disk.name;
                        add_note(
                            starter,
                            format!(
                                "Disk '{name}' lacks what was written in the box that ended at {at}: that box's volume was deleted before it could be saved."
                            ),
                        );
                    }
                    locks.push((id.clone(), records::change(stored, Some(&disk))));
                    lent.insert(key, disk);
                }
                Access::Denied { why, remedy } if *wish == DiskWish::Implied => {
                    starter.disk = None;
                    add_note(starter, format!("This box has no persistent disk: {why}. {remedy}"));
                }
                Access::Denied { why, remedy } => {
                    plan_stands = false;
                    ledger.end(id, Ending::failed(format!("Disk {why}. {remedy}"), now));
                }
                Access::Later(hold) => {
                    plan_stands = false;
                    // All at once, or each of them in turn could cost a plan.
                    let is_alike =
                        |other: &&Reservation| wanted(&other.request).as_ref() == Some(&key);
                    let alike = ledger.reservations.values().filter(is_alike);
                    for id in Vec::from_iter(alike.map(|waiter| waiter.id().clone())) {
                        ledger.hold(&id, Some(hold.clone()), now);
                    }
                }
            }
        }
        plan_stands.then_some(locks)
    }

    async fn read(&mut self, requests: &[Request], ledger: &Ledger) {
        let mut unread: BTreeSet<_> = requests.iter().filter_map(wanted).collect();
        unread.retain(|key| !self.found.contains_key(key));
        let find = async |key: Wanted| {
            let mut found = self.service.find_disk(&key.0, &key.1).await;
            // The holder's claim may end in the very commit that is being planned.
            if let Ok(Found::Ours(_, disk)) = &mut found
                && let Some(holder) = disk.holder()
                && let Some(entry) = ledger.reservations.get(&holder.id)
                && holder.tenure(entry) != Tenure::Live
            {
                disk.take_back(self.service.now());
            }
            (key, found)
        };
        let found = join_all(unread.into_iter().map(find)).await;
        self.found.extend(found);
    }

    /// A disk that cannot be read holds up nobody but those who want it.
    fn access(&self, request: &Request, now: Timestamp) -> Access {
        let Some(key) = wanted(request) else { return Access::Free };
        match &self.found[&key] {
            Ok(Found::Nothing) => Access::Free,
            Ok(Found::Ours(_, disk)) => disk.access(&request.options.disk, now),
            Ok(Found::Foreign) => {
                let (why, remedy) = not_adopted(&key.1);
                Access::Denied { why, remedy }
            }
            Err(fault) => Access::Later(Hold {
                until: matches!(fault, Fault::Passing(_)).then_some(now + RETRY_UNREADABLE),
                why: format!("disk '{}' cannot be read ({fault})", key.1),
            }),
        }
    }
}

/// Wakes the disks whose holders began to end, or ended, in this commit. The sweep finds any that
/// this misses.
pub(crate) async fn wake_returned(service: &Service, before: &Snapshot, after: &Ledger) {
    let returned = before.ledger.reservations.values().filter_map(|old| {
        let mount = old.disk.as_ref()?;
        let holder =
            Holder { pool: before.pool.clone(), id: old.id().clone(), attempt: old.attempt };
        let tenure =
            after.reservations.get(old.id()).map_or(Tenure::Over, |new| holder.tenure(new));
        (tenure != holder.tenure(old))
            .then(|| Subject::Disk { user: old.request.user.clone(), name: mount.name.clone() })
    });
    let wake = async |disk: Subject| {
        if let Err(fault) = service.wake_after(disk.clone().after(0), Duration::ZERO).await {
            tracing::warn!(?disk, %fault, "a disk was not woken");
        }
    };
    join_all(returned.map(wake)).await;
}

fn add_note(starter: &mut Reservation, note: String) {
    if let State::Preparing(starting) = &mut starter.state {
        starting.placement.notes.push(note);
    }
}

fn wanted(request: &Request) -> Option<Wanted> {
    Some((request.user.clone(), request.options.disk.name()?.into()))
}
