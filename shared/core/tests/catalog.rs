use gpuslice_core::catalog::{Catalog, DeviceKind, PlacementPolicy};
use gpuslice_core::fleet::Strategy;
use gpuslice_core::geometry::GpuModel;

fn with_model(model: &str, entries: &[&str]) -> String {
    let base = format!(
        "name: big, instance_type: p5.48xlarge, gpus_per_node: 8, vcpus: 192, memory_gib: 2048, \
         efa_cards: 32, gpu_model: {model}"
    );
    let lines = [base.as_str()].into_iter().chain(entries.iter().copied());
    lines.fold("skus:\n".into(), |yaml, entry| format!("{yaml}  - {{{entry}}}\n"))
}

fn h100_with(entries: &[&str]) -> String {
    with_model("h100-80gb", entries)
}

#[test]
fn builtin_catalog_has_the_clients_skus() {
    let catalog = Catalog::builtin();
    let figures = |name| catalog.sku(name).map(|sku| (sku.per_node, sku.capacity_per_node));

    assert_eq!((catalog.skus().len(), catalog.machines().count()), (19, 13));
    assert_eq!(figures("h100"), Some((8, 8)));
    assert_eq!(figures("h100-mig-1g"), Some((16, 56)));
    assert_eq!(figures("b200-mig-3g"), Some((2, 16)));
    assert_eq!(figures("cpu-arm"), Some((0, 1)));
    let worth = |name| catalog.sku(name).unwrap().gpu_equivalent();
    assert_eq!([worth("t4"), worth("h100-mig-3g"), worth("cpu-x86")], [1.0, 3.0 / 7.0, 0.0]);
}

#[test]
fn every_profile_of_every_model_becomes_a_sku_with_one_entry() {
    for model in GpuModel::all() {
        for profile in &model.profiles {
            let entry = format!("name: part, backing: big, profile: {}", profile.name);
            let catalog = Catalog::parse(&with_model(&model.name, &[&entry])).unwrap();
            let sku = catalog.sku("part").unwrap();
            assert_eq!(sku.kind, DeviceKind::Slice(profile.name.clone()));
            assert_eq!(sku.per_node, 8 * profile.max_instances);
        }
    }
}

#[test]
fn resource_follows_the_strategy_unless_overridden() {
    let catalog = Catalog::parse(&h100_with(&[
        "name: media, backing: big, profile: 1g.10gb+me, placement: spread",
        "name: own, backing: big, profile: 2g.20gb, resource: nvidia.com/medium",
    ]))
    .unwrap();
    let resource =
        |name, strategy| catalog.resource("big", &catalog.sku(name).unwrap().kind, strategy);

    assert_eq!(resource("media", Strategy::Mixed), "nvidia.com/mig-1g.10gb.me");
    assert_eq!(resource("media", Strategy::Single), "nvidia.com/gpu");
    assert_eq!(resource("own", Strategy::Mixed), "nvidia.com/medium");
    assert_eq!(resource("own", Strategy::Single), "nvidia.com/medium");
    assert_eq!(catalog.sku("media").unwrap().policy, PlacementPolicy::Spread);
}

#[test]
fn bad_entry_is_refused_with_its_name_and_the_cause() {
    let slice = "backing: big, profile: 1g.10gb";
    for (keys, cause) in [
        ("backing: bug, profile: 1g.10gb".into(), "unknown backing type 'bug'"),
        ("backing: big, profil: 1g.10gb".into(), "unknown key 'profil'; did you mean 'profile'?"),
        ("backing: big, profile: 3g.20gb".into(), "the nearest is 3g.40gb"),
        ("backing: big, profile: 1g.5gb".into(), "the nearest is 1g.10gb"),
        ("backing: big".into(), "'profile' is missing"),
        ("instance_type: c7i.large, gpus_per_node: 0".into(), "'vcpus' is missing"),
        (format!("{slice}, vcpus: 4"), "takes 'vcpus' from its backing"),
        (format!("{slice}, max_per_node: 57"), "at most 56"),
        (format!("{slice}, resource: amd.com/gpu"), "must start with 'nvidia.com/'"),
        (format!("{slice}, resource: nvidia.com/gpu.shared"), "shared replicas"),
        (format!("{slice}, resource: nvidia.com/mig-3g.40gb"), "another profile"),
    ] {
        let error = Catalog::parse(&h100_with(&[&format!("name: odd, {keys}")])).unwrap_err();
        let error = error.to_string();
        assert!(error.starts_with("entry 2 (odd): ") && error.contains(cause), "{error}");
    }
}

#[test]
fn entries_that_would_count_one_device_twice_are_refused() {
    let first = "name: a, backing: big, profile: 1g.10gb, resource: nvidia.com/x";
    for (second, cause) in [
        (first, "duplicate name"),
        ("name: b, backing: big, profile: 1g.10gb", "the same profile"),
        ("name: b, backing: big, profile: 2g.20gb, resource: nvidia.com/x", "the same 'resource'"),
    ] {
        let error = Catalog::parse(&h100_with(&[first, second])).unwrap_err().to_string();
        assert!(error.starts_with("entry 3") && error.contains(cause), "{error}");
    }
}

#[test]
fn file_saved_on_windows_reads_the_same() {
    let clean = h100_with(&["name: part, backing: big, profile: 1G.10GB"]);
    let catalog = Catalog::parse(&format!("\u{feff}{}\r\n", clean.replace('\n', "\r\n"))).unwrap();
    assert_eq!(catalog.sku("part").unwrap().kind, DeviceKind::Slice("1g.10gb".into()));
}
