use crate::nodes::*;
use crate::world::*;

#[test]
fn whole_gpus_and_slices_are_counted_apart() {
    let world = World::new([whole("a"), whole("b"), whole("c"), balanced("m")])
        .holding(on("a", ask("h100", 3, 60)))
        .holding(ask("h100-mig-1g", 5, 90));

    let gpus = world.offer("h100");
    assert_eq!((gpus.total, gpus.free, gpus.nodes, gpus.full_nodes), (24, 21, 3, 2));
    assert_eq!(gpus.max_reservable, 16);
    let etas = [(1, 0), (2, 0), (4, 0), (8, 0), (16, 0), (24, 60)];
    assert_eq!(gpus.size_etas, etas.map(|(size, minutes)| (size, at(minutes))).into());

    let slices = world.offer("h100-mig-1g");
    assert_eq!((slices.total, slices.free, slices.nodes, slices.full_nodes), (16, 11, 1, 0));
    assert_eq!((slices.max_reservable, slices.size_etas[&16]), (11, at(90)));
    assert_eq!(slices.size_etas.get(&20), None);
}

#[test]
fn devices_set_aside_for_a_waiter_are_free_only_for_what_fits_before_it() {
    let mut world = World::new([whole("a")]).holding(ask("h100", 4, 60));
    world.request(ask("h100", 8, 60));
    let offer = world.offer("h100");
    assert_eq!((offer.free, offer.max_reservable, offer.size_etas[&1]), (4, 0, at(120)));
    world.now = at(56);
    assert_eq!(world.offer("h100").free, 0);
}

#[test]
fn foreign_devices_are_in_the_total_and_never_free_below_zero() {
    let mut world = World::new([with_stock(whole("a"), |stock| stock.foreign = 9), whole("b")]);
    world.node("b").withheld = Some("cordoned".into());
    let offer = world.offer("h100");
    assert_eq!((offer.total, offer.free, offer.size_etas.len()), (8, 0, 0));
}
