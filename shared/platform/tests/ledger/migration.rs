//! What format 1 stored in another shape keeps its meaning.

use gpuslice_core::ledger::Ledger;
use gpuslice_core::reservation::Reservation;
use gpuslice_core::time::Timestamp;
use serde_json::{Value, json};

use crate::dump::Dump;

/// Changes an item's body, and leaves it in format 1.
fn change_in_format_1(dump: &Dump, scope: &str, prefix: &str, change: impl FnOnce(&mut Value)) {
    dump.change(scope, prefix, |item| {
        let mut body = serde_json::from_str(item["body"].as_str().unwrap()).unwrap();
        change(&mut body);
        item["body"] = body.to_string().into();
    });
}

fn find<'l>(ledger: &'l Ledger, short_id: &str) -> &'l Reservation {
    ledger.reservations.values().find(|it| it.id().short() == short_id).unwrap()
}

#[tokio::test]
async fn box_keeps_its_configuration() {
    let snapshot = Dump::format_1().store().load("h100").await.unwrap();

    let dev_box = &find(&snapshot.ledger, "07af9018").dev_box;

    assert_eq!((dev_box.wanted.revision, dev_box.wanted.jupyter), (3, true));
    assert_eq!(dev_box.wanted.collaborators, ["bob"]);
    assert_eq!(dev_box.applied, dev_box.wanted);
}

#[tokio::test]
async fn waiter_keeps_its_hold_and_what_it_was_told() {
    let dump = Dump::format_1();
    change_in_format_1(&dump, "pool#h100", "r#1496a3b3", |body| {
        body["reservation"]["state"]["queued"]["hold"] =
            json!({ "until": 9000, "why": "disk 'work' is being saved" });
    });
    change_in_format_1(&dump, "pools", "h100", |head| {
        head["agenda"]["supply"] = "A new node is starting.".into();
    });

    let ledger = dump.store().load("h100").await.unwrap().ledger.clone();

    let waiter = find(&ledger, "1496a3b3");
    let check = waiter.slowest_check().unwrap();
    assert_eq!(check.until, Some(Timestamp::from_secs(9)));
    assert_eq!(check.why.to_string(), "disk 'work' is being saved");
    assert_eq!(
        waiter.queue_status().unwrap().reason.to_string(),
        "the devices are in use. h100-mig-3g is free now"
    );
    assert_eq!(ledger.pool_state.launch.unwrap().to_string(), "A new node is starting.");
}
