use gpuslice_core::catalog::Catalog;
use gpuslice_core::fleet::Strategy;
use gpuslice_core::geometry::{GpuModel, footprint};
use gpuslice_core::layout::{CardLayout, NodeLayout};

fn model(name: &str) -> &'static GpuModel {
    GpuModel::named(name).unwrap()
}

fn card(counts: &[(&str, u32)]) -> CardLayout {
    CardLayout::sliced(counts.iter().copied())
}

fn refusal(name: &str, counts: &[(&str, u32)]) -> Option<String> {
    let checked = NodeLayout(vec![card(counts)]).check(model(name), Strategy::Mixed);
    checked.err().map(|error| error.to_string())
}

#[test]
fn h100_and_h200_are_as_real_cards_report_them() {
    // From NVML under driver 580.178.04: compute slices, most instances, size, starts.
    let reported: [(u32, u32, u32, &[u32]); 7] = [
        (1, 7, 1, &[0, 1, 2, 3, 4, 5, 6]),
        (1, 1, 1, &[0, 1, 2, 3, 4, 5, 6]),
        (1, 4, 2, &[0, 2, 4, 6]),
        (2, 3, 2, &[0, 2, 4]),
        (3, 2, 4, &[0, 4]),
        (4, 1, 4, &[0]),
        (7, 1, 8, &[0]),
    ];
    for (name, profiles) in [
        ("h100-80gb", "1g.10gb 1g.10gb+me 1g.20gb 2g.20gb 3g.40gb 4g.40gb 7g.80gb"),
        ("h200-141gb", "1g.18gb 1g.18gb+me 1g.35gb 2g.35gb 3g.71gb 4g.71gb 7g.141gb"),
    ] {
        let ours = &model(name).profiles;
        assert_eq!(ours.iter().map(|p| &*p.name).collect::<Vec<_>>().join(" "), profiles);
        for (profile, (compute, most, size, starts)) in ours.iter().zip(reported) {
            let placements: Vec<_> = starts.iter().map(|&start| footprint(start, size)).collect();
            assert_eq!((profile.compute_slices, profile.max_instances), (compute, most));
            assert_eq!(profile.placements, placements);
        }
    }
}

#[test]
fn name_does_not_fix_a_shape() {
    let most = |name| model(name).profile("1g.10gb").unwrap().max_instances;
    assert_eq!((most("a100-40gb"), most("h100-80gb")), (4, 7));
}

#[test]
fn seven_slice_card_has_77_layouts_and_37_without_the_wide_1g() {
    let profiles = ["1g.20gb", "1g.10gb", "2g.20gb", "3g.40gb", "4g.40gb", "7g.80gb"];
    assert_eq!(CardLayout::all_of(model("h100-80gb"), &profiles).len(), 77);
    assert_eq!(CardLayout::all_of(model("h100-80gb"), &profiles[1..]).len(), 37);
}

#[test]
fn every_profile_fits_as_often_as_its_maximum_and_no_more() {
    for model in GpuModel::all() {
        for profile in &model.profiles {
            let layouts = CardLayout::all_of(model, &[&profile.name]);
            assert_eq!(layouts.len() as u32, profile.max_instances);
            assert!(refusal(&model.name, &[(&profile.name, profile.max_instances + 1)]).is_some());
        }
    }
}

#[test]
fn overfull_card_is_refused_with_what_is_short() {
    for (name, counts, cause) in [
        ("h100-80gb", &[("3g.40gb", 2), ("1g.10gb", 1)][..], "9 memory slices of 8"),
        ("h100-80gb", &[("1g.10gb", u32::MAX)], "compute slices of 7"),
        ("h100-80gb", &[("2c.3g.40gb", 3)], "9 compute slices of 7"),
        ("h100-80gb", &[("3c.4g.40gb", 1)], "its sizes are [1, 2, 4]"),
        ("a30-24gb", &[("1g.6gb+me", 1), ("2g.12gb+me", 1)], "media engines"),
        ("rtx-pro-6000-96gb", &[("1g.24gb+me.all", 1), ("1g.24gb", 1)], "media engines"),
    ] {
        let error = refusal(name, counts).unwrap();
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(refusal("h100-80gb", &[("3g.40gb", 1), ("4g.40gb", 1)]), None);
    assert_eq!(refusal("h100-80gb", &[("1c.3g.40gb", 4), ("2c.3g.40gb", 1)]), None);
    assert_eq!(refusal("h100-80gb", &[("1c.3g.40gb", 2), ("2c.3g.40gb", 2)]), None);
    assert_eq!(refusal("a100-80gb", &[("2g.20gb", 3), ("1g.10gb+me", 1)]), None);
    assert_eq!(refusal("rtx-pro-6000-96gb", &[("1g.24gb+me.all", 1), ("1g.24gb-me", 3)]), None);
}

#[test]
fn single_strategy_takes_one_kind_of_device() {
    let small = card(&[("1g.10gb", 7)]);
    let is_legal = |cards: &[&CardLayout]| {
        let layout = NodeLayout(cards.iter().map(|&card| card.clone()).collect());
        layout.check(model("h100-80gb"), Strategy::Single).is_ok()
    };

    assert!(is_legal(&[&small, &card(&[("1g.10gb", 3)])]));
    assert!(is_legal(&[&CardLayout::Whole, &CardLayout::Whole]));
    assert!(!is_legal(&[&small, &CardLayout::Whole]));
    assert!(!is_legal(&[&small, &card(&[("2g.20gb", 3)])]));
    assert!(!is_legal(&[&card(&[("1g.10gb", 1), ("2g.20gb", 1)])]));
    assert!(!is_legal(&[&card(&[])]));
}

#[test]
fn split_compute_instances_are_not_advertised() {
    let layout = NodeLayout(vec![CardLayout::Whole, card(&[("1c.3g.40gb", 3), ("2g.20gb", 2)])]);

    let stock = layout.stock(&Catalog::builtin(), "h100", Strategy::Mixed);

    let advertised: Vec<_> = stock.iter().map(|stock| (&*stock.resource, stock.usable)).collect();
    assert_eq!(advertised, [("nvidia.com/gpu", 1), ("nvidia.com/mig-2g.20gb", 2)]);
}
