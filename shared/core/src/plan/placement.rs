//! Turns a booking that starts now into what its pods ask of Kubernetes.

use super::board::{Board, Booking};
use super::kinds::WHOLE;
use super::request::Shape;
use super::site::Seat;
use super::track::Supply;
use super::{Grant, Placement};
use crate::catalog::{DeviceKind, Policy};
use crate::fleet::Devices;

/// What EFA's libraries set aside.
const HUGEPAGES_MIB: u64 = 5120;

impl Board<'_> {
    /// For a booking on the nodes' present layouts.
    pub fn placements(&self, booking: &Booking<'_>) -> Vec<Placement> {
        booking.seats.iter().map(|seat| self.placement(seat, &booking.request.shape)).collect()
    }

    fn placement(&self, seat: &Seat, shape: &Shape<'_>) -> Placement {
        let (machine, kinds) = (self.setting.pool.machine, &self.setting.kinds);
        let site = &self.sites[seat.site];
        let node = site.node;
        let (kind, grant) = match (&node.devices, &site.tracks[seat.track].supply) {
            (_, Supply::Listed(cards)) => {
                (kinds.kind(seat.lane), Grant::Picked(cards.picks(seat.lane, &seat.devices)))
            }
            (Devices::Counted(stock), _) => {
                let kind = kinds.kind(seat.lane);
                let stock = stock.iter().find(|stock| stock.kind == kind && stock.usable > 0);
                (kind, Grant::Resource(stock.expect("the seat is in stock").resource.clone()))
            }
            _ => (DeviceKind::Slot, Grant::Slot),
        };

        // A loan brings a larger device, and no more of the node than was asked for.
        let share = shape.share(node, machine, kinds);
        let whole_node = shape.lane == WHOLE && share.is_all_gpus();
        let mut requests = share.requests();
        if whole_node {
            requests.efa_cards = if machine.efa_cards > 0 { node.room.efa_cards } else { 0 };
            requests.hugepages_mib = node.room.hugepages_mib.min(HUGEPAGES_MIB);
        }
        Placement {
            node: node.name.clone(),
            zone: node.zone.clone(),
            address: node.address,
            notes: notes(shape, &kinds.kind(shape.lane), &kind, &grant),
            kind,
            count: shape.count.into(),
            grant,
            requests,
            cpu_limit_millis: share.cpu_limit_millis(),
            memory_limit_mib: share.memory_limit_mib(),
            whole_node,
        }
    }
}

fn notes(shape: &Shape<'_>, asked: &DeviceKind, given: &DeviceKind, grant: &Grant) -> Vec<String> {
    let DeviceKind::Slice(profile) = asked else { return Vec::new() };
    let count = shape.count;
    let mut notes = Vec::new();
    if given != asked {
        let instead = match (given, count) {
            (DeviceKind::Slice(larger), 1) => format!("a {larger} slice"),
            (DeviceKind::Slice(larger), _) => format!("{count} slices of {larger}"),
            (_, 1) => "a whole GPU".to_owned(),
            _ => format!("{count} whole GPUs"),
        };
        notes.push(format!("You have {instead} in place of {profile}, so that you start sooner."));
    }
    if *given == DeviceKind::Gpu {
        return notes;
    }
    if count > 1 {
        notes.push(format!(
            "The {count} slices are separate devices, not one larger GPU: they share no memory."
        ));
    }
    let policy = if shape.policy() == Policy::Spread { "spread" } else { "distributed" };
    match grant {
        _ if shape.policy() == Policy::Packed => {}
        Grant::Picked(picks) => {
            let cards = picks.chunk_by(|a, b| a.card == b.card).count();
            if shape.policy() == Policy::Spread && cards < picks.len() {
                notes.push(format!("The slices are on {cards} GPU(s), as no more had one free."));
            }
        }
        Grant::Resource(_) | Grant::Slot => notes.push(format!(
            "Placement '{policy}' is not guaranteed: this machine's device plugin does not show \
             which GPU a slice is on."
        )),
    }
    notes
}
