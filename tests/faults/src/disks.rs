//! A CSI driver that follows the data, the users of disks, and what must hold for them.
//!
//! Data is a generation: a number that rises with each write. A box writes when it starts, and its
//! last write reaches the volume only as that is detached.

use std::collections::BTreeMap;
use std::rc::Rc;

use gpuslice_core::disk::{DEFAULT_NAME, Disk};
use gpuslice_core::id::SHORT_LENGTH;
use gpuslice_core::reservation::Reservation;
use gpuslice_platform::disks::{ATTACHMENT, CLAIM, SNAPSHOT};
use gpuslice_platform::objects::{Metadata, parse_object};
use gpuslice_platform::ports::{Item, Kind, Table};
use gpuslice_platform::store::decode;
use serde_json::{Value, json};

use crate::cluster::{all, name_of};
use crate::scenario::send;
use crate::tables::items_of;
use crate::world::World;

const NAMES: [&str; 2] = [DEFAULT_NAME, "work"];
const IN_USE: &str = "is in use by reservation ";
/// Where a claim or a snapshot has its generation; 0 is an empty disk.
const DATA: &str = "generation";

/// A user and a disk's name.
type Name = (String, String);

#[derive(Default)]
pub struct Storage {
    is_used: bool,
    /// Each disk's generations, with the reservation that wrote each.
    written: BTreeMap<Name, Vec<(u64, String)>>,
    /// Each clone's source, and the oldest generation that it may start from.
    clones: BTreeMap<Name, (Name, u64)>,
}

pub fn bring_into_use(world: &Rc<World>) {
    world.storage.borrow_mut().is_used = true;
    world.settings.borrow_mut().disk_contents_bucket = Some("listings".into());
    for _ in 0..world.between(0..4) {
        world.spawn(manage);
    }
}

/// With disks in use, most requests are one user's, so that they meet at the same disk.
pub fn pick_user(world: &World) -> &'static str {
    let is_used = world.storage.borrow().is_used;
    if world.chance(if is_used { 0.85 } else { 0.5 }) { "ada" } else { "bo" }
}

/// The disk fields of a reserve message.
pub fn asked(world: &World, user: &str) -> Value {
    if !world.storage.borrow().is_used || world.chance(0.1) {
        return json!({ "no_persistent_disk": true });
    }
    let mut names = vec![None, None, None, Some(NAMES[1].to_owned())];
    let own = records(world).into_iter().filter(|disk| disk.user == user);
    names.extend(own.map(|disk| Some(disk.name)));
    json!({ "disk_name": world.pick(&names) })
}

async fn manage(world: &Rc<World>) {
    world.sleep_ms(0..120_000).await;
    let (user, name) = (pick_user(world), world.pick(&NAMES));
    let target = format!("copy-{}", world.executor.unique());
    let action =
        world.pick(&["clone_disk", "clone_disk", "create_disk", "delete_disk", "clear_disk_lock"]);
    if action == "clone_disk" {
        let (source, mut storage) = ((user.into(), name.into()), world.storage.borrow_mut());
        let has_ended = |id: &String| {
            let items = world.items.borrow();
            items[&Table::Reservations.key(id)].contains_key("reservation_ended")
        };
        let written = storage.written.get(&source).into_iter().flatten();
        let oldest = written.filter(|(_, id)| has_ended(id)).map(|(data, _)| *data).max();
        storage.clones.insert((user.into(), target.clone()), (source, oldest.unwrap_or(0)));
    }
    let message = json!({
        "action": action, "user_id": user,
        "disk_name": name, "source_disk": name, "target_disk": target,
    });
    send(world, user, message);
}

/// A null is an object that does not exist.
pub fn object_changed(world: &Rc<World>, kind: Kind, old: &Value, new: &Value) {
    let made = new.clone();
    match kind {
        CLAIM if old.is_null() => world.spawn(async move |world| provision(world, &made).await),
        SNAPSHOT if old.is_null() => world.spawn(async move |world| snapshot(world, &made).await),
        CLAIM | SNAPSHOT if new.is_null() => {
            if kind == SNAPSHOT && old["status"]["readyToUse"] == true {
                world.note("snapshot pruned", || name_of(old).into());
            }
            newest_data_exists(world);
        }
        _ => {}
    }
}

async fn provision(world: &Rc<World>, claim: &Value) {
    world.sleep_ms(if world.chance(0.6) { 1..100 } else { 100..4000 }).await;
    let data = match claim["spec"]["dataSource"]["name"].as_str() {
        Some(name) => world.object(SNAPSHOT, name).as_ref().and_then(ready_data),
        None => Some(0),
    };
    if let Some(data) = data {
        let spec = json!({ "volumeName": claim["metadata"]["uid"] });
        world.amend(CLAIM, claim, json!({ "spec": spec, DATA: data }));
    }
}

async fn snapshot(world: &Rc<World>, snapshot: &Value) {
    let set = |status| world.amend(SNAPSHOT, snapshot, json!({ "status": status }));
    let claim = snapshot["spec"]["source"]["persistentVolumeClaimName"].as_str();
    world.sleep_ms(1..500).await;
    let data = claim.and_then(|claim| world.object(CLAIM, claim)?[DATA].as_u64());
    let is_stormy = world.weather.get().throttle > 0.0;
    if data.is_none() || is_stormy && world.chance(0.3) {
        set(json!({ "error": { "message": "it failed" } }));
        if data.is_none() || world.chance(0.6) {
            return world.note("snapshot failed", || name_of(snapshot).into());
        }
    }
    world.sleep_ms(if world.chance(0.7) { 1..2000 } else { 2000..40_000 }).await;
    set(json!({ "error": null, "readyToUse": true, DATA: data }));
}

fn ready_data(snapshot: &Value) -> Option<u64> {
    snapshot["status"][DATA].as_u64()
}

/// Runs the pod that lists a volume's files, if this is one.
pub async fn list(world: &Rc<World>, pod: &Value) -> bool {
    let is_lister = name_of(pod).starts_with("list-");
    if is_lister {
        world.sleep_ms(1..4000).await;
        let step = json!({ "state": { "terminated": { "exitCode": 0 } } });
        world.amend(Kind::POD, pod, json!({ "status": { "initContainerStatuses": [step] } }));
    }
    is_lister
}

/// Returns once the pod has its disk, if it has one, or is gone.
pub async fn mount(world: &Rc<World>, pod: &Value, node: &str) {
    let mut volumes = pod["spec"]["volumes"].as_array().into_iter().flatten();
    let Some(name) = volumes.find_map(|it| it["persistentVolumeClaim"]["claimName"].as_str())
    else {
        return;
    };
    let claim = loop {
        match world.object(CLAIM, name) {
            _ if world.current(Kind::POD, pod).is_none() => return,
            Some(claim) if claim[DATA].is_u64() => break claim,
            _ => world.sleep_ms(50..1000).await,
        }
    };
    let attachment = json!({
        "metadata": { "name": format!("csi-{}", world.executor.unique()) },
        "spec": { "nodeName": node, "source": { "persistentVolumeName": claim["spec"]["volumeName"] } },
    });
    let attachment = world.create(ATTACHMENT.everywhere(), attachment).expect("its name is new");
    // Nobody is told of a pod that a stalled invocation made after its claim, so nobody writes there.
    let writer = holder_of(world, pod);
    if let Some((disk, _)) = &writer {
        let data = claim[DATA].as_u64().unwrap_or_default();
        require_newest(world, disk, data, name_of(pod));
        world.note(if data > 0 { "disk restored" } else { "disk made" }, || name.into());
    }
    let write = move |world: &Rc<World>| {
        let Some((disk, id)) = writer.clone() else { return };
        let data = world.executor.unique() + 1;
        world.storage.borrow_mut().written.entry(disk).or_default().push((data, id));
        world.amend(CLAIM, &claim, json!({ DATA: data }));
        newest_data_exists(world);
    };
    write(world);
    let pod = pod.clone();
    world.spawn(async move |world| {
        while world.current(Kind::POD, &pod).is_some() {
            world.sleep_ms(500..3000).await;
        }
        world.sleep_ms(if world.chance(0.8) { 1..500 } else { 500..30_000 }).await;
        write(world);
        world.remove(ATTACHMENT, &attachment);
    });
}

/// The disk and the ID of the reservation whose claim this pod is of.
fn holder_of(world: &World, pod: &Value) -> Option<(Name, String)> {
    let (metadata, expected) =
        (parse_object::<Metadata>(&pod["metadata"]).ok()?, world.expected.borrow());
    let mut claims = expected.ledger.values().filter(|it| it.state.placement().is_some());
    let holder = claims.find(|reservation| metadata.belongs_to(reservation))?;
    let name = holder.request.options.disk.name()?;
    Some(((holder.request.user.clone(), name.into()), holder.id().to_string()))
}

fn require_newest(world: &World, disk: &Name, data: u64, found_in: &str) {
    let storage = world.storage.borrow();
    let generations = |disk| storage.written.get(disk).into_iter().flatten().map(|(data, _)| *data);
    let is_newest = match (generations(disk).next_back(), storage.clones.get(disk)) {
        (None, Some((source, oldest))) => {
            data >= *oldest && generations(source).chain([0]).any(|written| written == data)
        }
        (newest, _) => data == newest.unwrap_or(0),
    };
    world
        .require(is_newest, || format!("stale data: {found_in} has generation {data} of {disk:?}"));
}

fn newest_data_exists(world: &World) {
    let objects = world.objects.borrow();
    let volumes = all(&objects, CLAIM).filter_map(|claim| claim[DATA].as_u64());
    let copies: Vec<_> = volumes.chain(all(&objects, SNAPSHOT).filter_map(ready_data)).collect();
    for (disk, written) in &world.storage.borrow().written {
        let is_safe = written.last().is_none_or(|(newest, _)| copies.contains(newest));
        world.require(is_safe, || format!("lost data: no copy of {disk:?} is the newest"));
    }
}

fn records(world: &World) -> Vec<Disk> {
    let items = world.items.borrow();
    let records = items_of(&items, Table::Ledger).filter(|(key, _)| key.hash.starts_with("disks#"));
    records.map(|(_, item)| decode(item).expect("the ledger is readable")).collect()
}

/// No box goes without its disk because of itself, or of a reservation of its pool that has ended.
/// Of another pool, a pass cannot be sure.
pub fn claim_made(world: &World, pool: &str, starter: &Reservation) {
    let notes = starter.state.placement().map(|placement| placement.notes.concat());
    let Some((_, rest)) = notes.as_deref().and_then(|notes| notes.split_once(IN_USE)) else {
        return;
    };
    let (short, items) = (&rest[..SHORT_LENGTH], world.items.borrow());
    let has_ended = items_of(&items, Table::Reservations).any(|(key, row)| {
        key.hash.starts_with(short)
            && row["gpu_type"].as_str().is_some_and(|sku| sku.starts_with(pool))
            && row.contains_key("reservation_ended")
    });
    world.require(!has_ended && short != starter.id().short(), || {
        format!("{} has no disk because of {short}, which does not hold it", starter.id())
    });
}

/// What shows that some disk is not at rest yet, if anything does.
pub fn unfinished(world: &World) -> Option<String> {
    let (disks, items, objects) = (records(world), world.items.borrow(), world.objects.borrow());
    let is_busy = |row: &Item| row["in_use"] == true || row["is_backing_up"] == true;
    let mut busy = items.iter().filter(|(key, item)| {
        key.hash == "disks-busy" || key.table == Table::Disks && is_busy(item)
    });
    let is_stray = |snapshot: &&Value| !disks.iter().any(|disk| disk.keeps(name_of(snapshot)));
    let listers = all(&objects, Kind::POD).filter(|pod| name_of(pod).starts_with("list-"));
    let mut unused =
        all(&objects, CLAIM).chain(all(&objects, SNAPSHOT).filter(is_stray)).chain(listers);
    let stuck = busy.next().map(|(key, _)| format!("stuck disk: {key:?}"));
    stuck.or_else(|| unused.next().map(|object| format!("leaked object: {}", name_of(object))))
}

/// One more reservation would find the newest data of each disk.
pub fn outcomes(world: &World) {
    for Disk { user, name, snapshots, .. } in records(world) {
        let data = snapshots.last().map_or(Some(0), |newest| {
            world.object(SNAPSHOT, &newest.name).as_ref().and_then(ready_data)
        });
        world.require(data.is_some(), || format!("the snapshot of {user}'s {name} is gone"));
        if name.starts_with("copy-") && data > Some(0) {
            world.note("disk cloned", || name.clone());
        }
        require_newest(world, &(user, name), data.unwrap_or(0), "its last snapshot");
    }
}

/// Whether the request failed only because another held the disk that it named.
pub fn was_refused(row: &Item) -> bool {
    let reason = row.get("failure_reason").and_then(Value::as_str);
    reason.is_some_and(|reason| reason.contains(IN_USE))
}
