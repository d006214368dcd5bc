//! What users and operators ask of disks. Each request can be repeated with the effect of once.

use gpuslice_core::disk::{Access, Disk, Inherited, State};
use gpuslice_core::reservation::{DiskWish, Request};
use gpuslice_core::time::Timestamp;
use gpuslice_platform::disks::records::{self, Stored};
use gpuslice_platform::ports::{Fault, Result, Write};
use gpuslice_platform::reject;
use gpuslice_platform::store::directory;
use gpuslice_platform::wire::disk::{check_name, refusal};
use gpuslice_platform::wire::excerpt;
use gpuslice_platform::wire::message::{DiskAction, Message, Rejection};

use super::{Found, not_adopted};
use crate::Service;
use crate::intake::Failure;
use crate::wake::Subject;

const MAX_DISKS: usize = 200;
/// Only a user's own requests and passes contend for a disk.
const ATTEMPTS: usize = 8;
const MAX_NAME_BYTES: usize = 1024;

/// Refuses at once what the request would be refused when its turn came.
pub async fn vet(service: &Service, request: &Request) -> Result<(), Failure> {
    let wish = &request.options.disk;
    let DiskWish::Named(name) = wish else { return Ok(()) };
    if request.group.is_some() {
        return match service.find_disk(&request.user, name).await? {
            Found::Nothing => require_room(service, &request.user, name).await,
            // Only the pool's pass can refuse the rest of its group with it.
            Found::Foreign | Found::Ours(..) => Ok(()),
        };
    }
    match find(service, &request.user, name).await? {
        None => require_room(service, &request.user, name).await,
        // A message that comes twice finds its own lock.
        Some((_, disk)) if disk.holder().is_some_and(|holder| holder.id == request.id) => Ok(()),
        Some((_, disk)) => match disk.access(wish, service.now()) {
            Access::Denied { why, remedy } => reject!("Disk {why}. {remedy}"),
            Access::Free | Access::Later(_) => Ok(()),
        },
    }
}

/// Returns the disk, as what needs a pass now. A rejection is also shown to its user.
pub async fn record(
    service: &Service,
    user: &str,
    action: DiskAction,
    message: &Message,
    sent: Timestamp,
) -> Result<Vec<Subject>, Failure> {
    let outcome = carry_out(service, user, action, message, sent).await;
    if let Err(Failure::Rejected(why)) = &outcome
        && let Some(answer) = refusal(message, why, service.now())
    {
        service.outside.tables.attempt(vec![answer]).await?;
    }
    outcome
}

async fn carry_out(
    service: &Service,
    user: &str,
    action: DiskAction,
    message: &Message,
    sent: Timestamp,
) -> Result<Vec<Subject>, Failure> {
    let field = if action == DiskAction::Clone { "target_disk" } else { "disk_name" };
    let name: String = message.required(field)?;
    commit(service, async || match action {
        DiskAction::Create => create(service, user, &name, None, sent).await,
        DiskAction::Clone => {
            let source =
                require(service, user, &message.required::<String>("source_disk")?).await?;
            create(service, user, &name, Some(source), sent).await
        }
        DiskAction::Delete => delete(service, user, &name, sent).await,
        // No lock outlives its claim. The pass that follows does what a lost wake-up would have.
        DiskAction::Unlock => require(service, user, &name).await.map(|_| Vec::new()),
    })
    .await?;
    Ok(vec![Subject::Disk { user: user.into(), name }])
}

/// Moves a disk that is at rest, with all its snapshots, to a name that is free.
pub async fn rename(service: &Service, user: &str, old: &str, new: &str) -> Result<(), Failure> {
    check_name(new)?;
    let tables = &*service.outside.tables;
    commit(service, async || {
        if let Some((_, taken)) = find(service, user, new).await? {
            if taken.former_name.as_deref() == Some(old)
                && find(service, user, old).await?.is_none()
            {
                return Ok(Vec::new());
            }
            reject!("{user} has a disk named '{new}' already. Choose another name.");
        }
        let (stored, disk) = require(service, user, old).await?;
        if disk.state != State::Idle {
            reject!("Disk '{old}' is in use or being saved. Try again once it is at rest.");
        }
        for live in directory::live(tables, user, "").await? {
            let entry = service.store.reservation(&live.pool, &live.id).await?;
            if entry
                .is_some_and(|it| it.is_waiting() && it.request.options.disk.name() == Some(old))
            {
                reject!("Reservation {} waits for disk '{old}'. Cancel it first.", live.id.short());
            }
        }
        let renamed = Disk { name: new.into(), former_name: Some(old.into()), ..disk };
        let mut writes = records::change(Some(&stored), Some(&renamed));
        writes.push(directory::turn(tables, user).await?);
        Ok(writes)
    })
    .await
}

/// Has the next box of a disk that is at rest start from one of its other snapshots.
pub async fn restore(
    service: &Service,
    user: &str,
    name: &str,
    snapshot: &str,
) -> Result<(), Failure> {
    commit(service, async || {
        let (stored, mut disk) = require(service, user, name).await?;
        if disk.state != State::Idle {
            reject!("Disk '{name}' is in use or being saved. Try again once it is at rest.");
        }
        if !disk.keeps(snapshot) {
            let kept: Vec<_> = disk.snapshots.iter().rev().map(|it| it.name.as_str()).collect();
            reject!(
                "Disk '{name}' has no snapshot '{}'. Choose one of: {}.",
                excerpt(snapshot, 70),
                kept.join(", ")
            );
        }
        disk.restore(snapshot);
        Ok(records::change(Some(&stored), Some(&disk)))
    })
    .await
}

/// Whether this disk of the Python backend has been taken over, whatever it is called now.
pub async fn is_adopted(service: &Service, user: &str, name: &str) -> Result<bool> {
    let id = Inherited::blank(user, name).id;
    let disks = records::all(&*service.outside.tables, user).await?;
    Ok(disks.iter().any(|stored| stored.disk.id == id))
}

/// Takes over a disk of the Python backend; false if that was done before. Its holder must be in
/// the ledger by now. The next sweep saves a volume that has none.
pub async fn adopt(service: &Service, inherited: &Inherited) -> Result<bool, Failure> {
    let (tables, Inherited { user, name, .. }) = (&*service.outside.tables, inherited);
    if is_adopted(service, user, name).await? {
        return Ok(false);
    }
    if records::read(tables, user, name).await?.is_some() {
        reject!(
            "{user} has made a new disk named '{name}'. Rename it with gpuslice disk rename, then adopt again."
        );
    }
    service.volumes().wrap(inherited).await?;
    tables.write(records::change(None, Some(&inherited.disk(service.now())))).await?;
    Ok(true)
}

/// Works the writes out again for as long as another invocation gets there first.
async fn commit(
    service: &Service,
    writes: impl AsyncFn() -> Result<Vec<Write>, Failure>,
) -> Result<(), Failure> {
    for _ in 0..ATTEMPTS {
        match service.outside.tables.write(writes().await?).await {
            Err(Fault::Unmet(_) | Fault::Conflict(_)) => {}
            written => return Ok(written?),
        }
    }
    Err(Fault::Passing("a disk keeps changing".into()).into())
}

async fn create(
    service: &Service,
    user: &str,
    name: &str,
    source: Option<(Stored, Disk)>,
    sent: Timestamp,
) -> Result<Vec<Write>, Failure> {
    let now = service.now();
    let (stored, mut disk) = match find(service, user, name).await? {
        None => {
            require_room(service, user, name).await?;
            (None, Disk::new(user, name, service.settings.disk_gib, now))
        }
        // Clients no longer show it, and its record is about to go.
        Some((stored, disk)) if disk.is_due_for_purge(now) => {
            (Some(stored), Disk { purge_at: None, created: now, last_used: None, ..disk })
        }
        Some(_) => return Ok(Vec::new()),
    };
    disk.wanted_at = sent;
    let mut writes = Vec::new();
    if let Some((stored_source, source)) = source {
        if source.purge_at.is_some() {
            reject!("Disk '{}' was deleted. Reserve with it to have it back.", source.name);
        }
        disk.copy(&source, now);
        // If its holder is ending, the stored source must say so, or the clone would not wait.
        writes.extend(records::change(Some(&stored_source), Some(&source)));
        writes.push(directory::turn(&*service.outside.tables, user).await?);
    }
    writes.extend(records::change(stored.as_ref(), Some(&disk)));
    Ok(writes)
}

async fn delete(
    service: &Service,
    user: &str,
    name: &str,
    sent: Timestamp,
) -> Result<Vec<Write>, Failure> {
    let (stored, mut disk) = require(service, user, name).await?;
    if let State::Held { holder, .. } = &disk.state {
        reject!("Disk '{name}' is in use by reservation {}. Cancel that first.", holder.id.short());
    }
    if disk.wanted_at > sent {
        reject!("Disk '{name}' was made or used after this request to delete it, so it is kept.");
    }
    disk.delete(service.now());
    Ok(records::change(Some(&stored), Some(&disk)))
}

async fn find(
    service: &Service,
    user: &str,
    name: &str,
) -> Result<Option<(Stored, Disk)>, Failure> {
    // An adopted disk may have any name that DynamoDB takes as a key.
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
        check_name(name)?;
    }
    match service.find_disk(user, name).await? {
        Found::Nothing => Ok(None),
        Found::Ours(stored, disk) => Ok(Some((*stored, *disk))),
        Found::Foreign => {
            let (why, remedy) = not_adopted(name);
            reject!("Disk {why}. {remedy}")
        }
    }
}

async fn require(service: &Service, user: &str, name: &str) -> Result<(Stored, Disk), Failure> {
    let unknown = || {
        let name = excerpt(name, 70);
        Rejection(format!("{user} has no disk named '{name}'. See gpu-dev disk list.")).into()
    };
    find(service, user, name).await?.ok_or_else(unknown)
}

async fn require_room(service: &Service, user: &str, name: &str) -> Result<(), Failure> {
    check_name(name)?;
    if records::count(&*service.outside.tables, user).await? >= MAX_DISKS {
        reject!(
            "A user can have {MAX_DISKS} disks, deleted ones included until they are purged. Use one that you have."
        );
    }
    Ok(())
}
