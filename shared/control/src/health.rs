//! Finds what costs money or keeps users waiting, and will not mend by itself.

use std::time::Duration;

use gpuslice_core::ledger::Ledger;
use gpuslice_core::reservation::State;
use gpuslice_platform::inventory::Inventory;
use gpuslice_platform::store::Ledgers;

use crate::Service;

/// A pod that takes this much longer than its grace period to go is stuck.
const LONGEST_RELEASE: Duration = Duration::from_secs(300);

/// The sweep's part. Both figures have alarms.
pub(crate) fn report(service: &Service, ledgers: &Ledgers, inventory: &Inventory) {
    let readable = || ledgers.pools.values().map(|snapshot| &snapshot.ledger);
    let broken = broken_nodes(service, readable(), inventory);
    broken.iter().for_each(|node| tracing::warn!(broken = true, "{node}"));
    service.clients.events.measure("BrokenNodes", None, broken.len() as f64);

    let long_ago = service.now() - service.settings.grace - LONGEST_RELEASE;
    for reservation in readable().flat_map(|ledger| ledger.reservations.values()) {
        let id = reservation.id();
        let pause = reservation.failed_attempt.as_ref().filter(|it| it.retry_at > service.now());
        match (&reservation.state, pause) {
            (State::Releasing { since, .. }, _) if *since < long_ago => {
                service.note_stalled(format_args!("the pod of {id} does not go"))
            }
            (_, Some(failed_attempt)) => {
                service.note_stalled(format_args!("{id} cannot start: {}", failed_attempt.why))
            }
            _ => {}
        }
    }
}

/// The machines that are billed and serve nobody, each with the cause.
pub fn broken_nodes<'a>(
    service: &Service,
    ledgers: impl Iterator<Item = &'a Ledger>,
    inventory: &Inventory,
) -> Vec<String> {
    let (now, mut broken) = (service.now(), Vec::new());
    let joined_before = now - service.settings.join;
    for machine in service.catalog.machines() {
        let fleet = service.nodes_of(inventory, machine);
        let nodes = inventory.broken_nodes(&fleet, service.template.tolerations(), joined_before);
        broken.extend(
            nodes.map(|it| format!("{}: {}", it.name, it.withheld.as_deref().unwrap_or_default())),
        );
    }
    for (name, record) in ledgers.flat_map(|ledger| &ledger.nodes) {
        broken.extend(record.quarantine_at(now).map(|it| format!("{name}: {}", it.why)));
        if record.unjoined_since.is_some_and(|since| since < joined_before) {
            broken.push(format!("{name}: the instance runs, but has not joined the cluster"));
        }
    }
    broken
}
