use gpuslice_core::catalog::PlacementPolicy;
use gpuslice_core::fleet::Pick;
use gpuslice_core::plan::{Ask, Decision, Grant};

use crate::nodes::*;
use crate::world::*;

fn slices(count: u32, policy: PlacementPolicy) -> Ask {
    Ask { policy: Some(policy), ..ask("h100-mig-1g", count, 60) }
}

fn picks(decision: &Decision) -> Vec<(&str, u16)> {
    let Grant::Picked(picks) = &placed(decision).grant else { panic!("{decision:?}") };
    picks.iter().map(|pick| (pick.card.as_str(), pick.footprint)).collect()
}

/// Two idle slices on card 0, and one on a busier card 1.
fn uneven() -> World {
    let card = |foreign| sliced_card(&[(G1, 0), (G1, 1), (G3, 4)], foreign);
    World::new([listed("n", [card(0), card(0b1111_0001)])])
}

#[test]
fn packed_takes_the_busiest_card_that_holds_them_all() {
    assert_eq!(picks(&uneven().request(slices(1, PlacementPolicy::Packed))), [("n/1", 0b10)]);
    assert_eq!(
        picks(&uneven().request(slices(2, PlacementPolicy::Packed))),
        [("n/0", 1), ("n/0", 0b10)]
    );
}

#[test]
fn distributed_takes_the_least_loaded_card() {
    let decision = uneven().request(slices(2, PlacementPolicy::Distributed));
    assert_eq!(picks(&decision), [("n/0", 1), ("n/0", 0b10)]);
}

#[test]
fn spread_spans_both_cards_and_says_that_slices_are_separate() {
    let decision = uneven().request(slices(2, PlacementPolicy::Spread));
    assert_eq!(picks(&decision), [("n/0", 1), ("n/1", 0b10)]);
    let [note] = &placed(&decision).notes[..] else { panic!("{decision:?}") };
    assert!(note.contains("separate devices"));
}

#[test]
fn spread_prefers_dra_and_otherwise_is_not_guaranteed() {
    let dra = listed("z", [balanced_card(), balanced_card()]);
    let mut world = World::new([counted("a", &[(G1, 3)]), dra]);
    let shared = world.request(slices(3, PlacementPolicy::Spread));
    assert_eq!(placed(&shared).node, "z");
    assert!(placed(&shared).notes[1].contains("on 2 GPU"));
    let blind = world.request(slices(2, PlacementPolicy::Spread));
    assert!(placed(&blind).notes[1].contains("'spread' is not guaranteed"));
}

#[test]
fn room_on_a_partitionable_card_follows_the_legal_placements() {
    let world = World::new([listed("n", [partitionable_card(0b0010_0011)])]);
    let free =
        ["h100-mig-1g", "h100-mig-2g", "h100-mig-3g", "h100"].map(|sku| world.offer(sku).free);
    assert_eq!(free, [4, 1, 0, 0]);
    assert_eq!(world.offer("h100-mig-1g").total, 7);
}

#[test]
fn slice_goes_to_the_card_that_loses_least() {
    // A 1g on card 0 would cost its last 3g; card 1 has a gap that nothing larger could use.
    let cards = [partitionable_card(0b1111), partitionable_card(0b1), partitionable_card(0)];
    let decision = World::new([listed("n", cards)]).request(ask("h100-mig-1g", 1, 60));
    assert_eq!(picks(&decision), [("n/1", 0b10)]);
}

#[test]
fn gpu_and_its_own_slice_are_never_both_handed_out() {
    let mut world = World::new([partitionable("n", 1)]).holding(ask("h100-mig-1g", 1, 60));
    assert_eq!(waits(&world.request(ask("h100", 1, 30))).0, Some(at(60)));
    assert_eq!(waits(&world.request(ask("h100-mig-3g", 1, 61))).0, Some(at(90)));
}

#[test]
fn what_the_scheduler_allocated_outranks_what_was_planned() {
    let mut world = World::new([partitionable("n", 1)]).holding(ask("h100-mig-1g", 1, 60));
    let actual = Pick { card: "n/0".into(), uuid: None, footprint: 0b1_0000 };
    world.fleet.allocated.insert(world.held[0].id.clone(), vec![actual]);
    assert_eq!(picks(&world.request(ask("h100-mig-3g", 1, 60))), [("n/0", 0b1111)]);
}

#[test]
fn unallocated_slice_whose_place_was_taken_still_holds_one() {
    let mut world = World::new([partitionable("n", 1)])
        .holding(ask("h100-mig-1g", 1, 60))
        .holding(ask("h100-mig-1g", 1, 60));
    let firsts_place = Pick { card: "n/0".into(), uuid: None, footprint: 1 };
    world.fleet.allocated.insert(world.held[1].id.clone(), vec![firsts_place]);
    assert_eq!(world.offer("h100-mig-1g").free, 5);
}
