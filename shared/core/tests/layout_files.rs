use gpuslice_core::catalog::Catalog;
use gpuslice_core::fleet::Strategy;
use gpuslice_core::geometry::GpuModel;
use gpuslice_core::layout::declared::{Declaration, LayoutFile, Target};
use gpuslice_core::layout::import::import;
use gpuslice_core::layout::parted::Entry;
use gpuslice_core::layout::{CardLayout, NodeLayout};
use gpuslice_core::time::Timestamp;
use serde_json::json;

const BALANCED: &str = "2 x 1g.10gb + 2g.20gb + 3g.40gb";

fn declare(yaml: &str) -> Result<Vec<Declaration>, String> {
    LayoutFile::parse(yaml)
        .and_then(|file| file.declarations(&Catalog::builtin(), "fleet", Timestamp::default()))
        .map_err(|error| error.to_string())
}

fn on(model: &str, gpus: u32, yaml: &str) -> Result<String, String> {
    let layout =
        declare(yaml)?[0].resolve(GpuModel::named(model).unwrap(), gpus, Strategy::Mixed)?;
    Ok(layout.to_string())
}

fn with_rules(rules: &str) -> String {
    format!("layouts: {{mine: [{rules}]}}\nassign: [{{node: a, layout: mine}}]")
}

fn with_preset(name: &str) -> String {
    format!("assign: [{{node: a, layout: {name}}}]")
}

fn operator(devices: &str) -> String {
    format!(
        "apiVersion: operators.riskfuel.com/v1alpha1\nkind: MigOperator\nmetadata: {{name: x}}\n\
         spec: {{nodes: {{dgx1: {{remote_user: ops, devices: [{devices}]}}}}}}"
    )
}

#[test]
fn presets_follow_the_card() {
    for (model, gpus, preset, layout) in [
        ("h100-80gb", 8, "all-balanced", format!("8 of ({BALANCED})")),
        ("h100-80gb", 8, "six-whole-two-balanced", format!("6 whole, 2 of ({BALANCED})")),
        ("h100-80gb", 8, "all-1g.10gb", "8 of (7 x 1g.10gb)".into()),
        ("a100-40gb", 8, "ALL-1g.10GB", "8 of (4 x 1g.10gb)".into()),
        ("h100-80gb", 1, "all-1g.10gb.me", "1 of (1g.10gb+me)".into()),
        ("a30-24gb", 2, "all-balanced", "2 of (2 x 1g.6gb + 2g.12gb)".into()),
    ] {
        assert_eq!(on(model, gpus, &with_preset(preset)), Ok(layout));
    }
}

#[test]
fn later_rules_make_exceptions_and_names_are_mig_managers() {
    let file = with_rules(
        "{gpus: all, slices: {7c.7g.80gb: 1, 2g.20gb: 0}}, {gpus: [0], mig: false}, \
         {gpus: [2], slices: {1C.3G.40GB: 3}}, {gpus: all, models: [a30-24gb], mig: false}",
    );
    let expected = "1 whole, 1 of (7g.80gb), 1 of (3 x 1c.3g.40gb)";
    assert_eq!(on("h100-80gb", 3, &file).unwrap(), expected);
}

#[test]
fn bad_file_is_refused_with_no_cluster() {
    for (file, cause) in [
        (with_rules("{gpus: [0], slices: {3g.40gb: 2, 1g.10gb: 1}}"), "9 memory slices of 8"),
        (with_rules("{gpus: [0], slices: {3g.40gb: 1, 1g.11gb: 1}}"), "the nearest is 1g.10gb"),
        (with_rules("{gpus: [0], slices: {7g.79gb: 1}}"), "the nearest is 7g.80gb"),
        (with_preset("all-balanced") + "\n---\nassign: []", "single YAML document"),
        (with_rules("{gpus: [0], mig: false, slices: {1g.10gb: 1}}"), "with MIG off"),
        (with_rules("{gpus: [0]}"), "give it 'slices'"),
        (with_rules("{gpus: most, mig: false}"), "'all' or a list"),
        (with_rules("{gpus: [0], slice: {1g.10gb: 1}}"), "unknown field `slice`"),
        (with_rules("{gpus: [0, 1], mig: true}, {gpus: [1], mig: false}"), "GPU 1 is named twice"),
        (with_preset("all-ballanced"), "did you mean 'all-balanced'?"),
        (with_preset("all-1g.5gb, gpu_type: h100"), "the presets are"),
        (with_preset("all-balanced, gpu_type: t4"), "t4 has no MIG"),
        (with_preset("all-balanced, group: g"), "either 'node' or 'group'"),
        (
            "assign: [{group: g, layout: all-balanced}, {group: fleet-g, layout: all-disabled}]"
                .into(),
            "group g has a layout already",
        ),
    ] {
        let error = declare(&file).unwrap_err();
        assert!(error.contains(cause) && !error.contains("from_"), "{error}");
    }
}

#[test]
fn layout_is_checked_against_the_node_that_gets_it() {
    let beyond = on("h100-80gb", 8, &with_rules("{gpus: [8], mig: false}")).unwrap_err();
    assert!(beyond.contains("names GPU 8"), "{beyond}");
    let wide = on("a100-40gb", 8, &with_rules("{gpus: [3], slices: {1g.10gb: 7}}")).unwrap_err();
    assert!(wide.contains("GPU 3") && wide.contains("14 memory slices"), "{wide}");
}

#[test]
fn mig_operator_resource_becomes_a_file_that_means_the_same() {
    let split = "{profile: 3g.20gb, computeInstances: [1c.3g.20gb, 2c.3g.20gb]}";
    let full = "{profile: 2g.10gb, computeInstances: [2c.2g.10gb]}, {profile: 1g.5gb}";
    let devices = format!(
        "{{gpu: 0, migEnabled: False}}, {{gpu: 1, migEnabled: True, gpuInstances: [{split}, {full}]}}"
    );

    let yaml = import(&operator(&devices), None).unwrap().file.to_yaml();

    assert_eq!(declare(&yaml).unwrap()[0].target, Target::Node("dgx1".into()));
    let expected = "1 whole, 1 of (1c.3g.20gb + 1g.5gb + 2c.3g.20gb + 2g.10gb)";
    assert_eq!(on("a100-40gb", 2, &yaml).unwrap(), expected);
}

#[test]
fn import_refuses_what_it_cannot_keep() {
    let gpu = |instances: &str| {
        operator(&format!("{{gpu: 0, migEnabled: true, gpuInstances: [{instances}]}}"))
    };
    let half = "{profile: 3g.20gb, computeInstances: [1c.3g.20gb]}";
    let two_thirds = "{profile: 3g.20gb, computeInstances: [1c.3g.20gb, 1c.3g.20gb]}";
    let parted = |devices| {
        format!(
            "version: v1\nmig-configs: {{x: [{{devices: all, mig-enabled: true, mig-devices: {devices}}}]}}"
        )
    };
    for (file, cause) in [
        (gpu(&format!("{half}, {half}")), "would make 1, not 2"),
        (
            gpu(&format!("{two_thirds}, {two_thirds}")),
            "would make [1c.3g.20gb] and [1c.3g.20gb, 1c.3g.20gb, 1c.3g.20gb]",
        ),
        (gpu("{profile: 3g.20gb, computeInstances: [1c.2g.10gb]}"), "no compute instance of"),
        (gpu("{profile: 3g.20gb}, {profile: 3g.20gb}, {profile: 1g.5gb}"), "node dgx1, GPU 0"),
        (parted("{3g.40gb: 2, 1g.10gb: 1}"), "does not fit"),
        (parted("{9g.99gb: 1}"), "has no profile"),
        ("kind: Pod".into(), "not a mig-parted config"),
    ] {
        let error = import(&file, None).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn mig_parted_filters_become_models() {
    let config = r#"
version: v1
mig-configs:
  small:
    - {device-filter: "0x20B010DE", devices: all, mig-enabled: true, mig-devices: {1g.5gb: 7}}
    - {device-filter: ["0x233010de"], devices: [1], mig-enabled: true, mig-devices: {1g.10gb: 7}}
  exotic:
    - {device-filter: "0x123410DE", devices: all, mig-enabled: true, mig-devices: {1g.9gb: 7}}
"#;
    let wrapped = json!({ "kind": "ConfigMap", "data": { "config.yaml": config } }).to_string();

    let imported = import(config, None).unwrap();

    assert_eq!(import(&wrapped, Some("small")).unwrap().file, imported.file);
    assert!(imported.left_out[0].contains("exotic"));
    let yaml = imported.file.to_yaml() + &with_preset("small");
    assert_eq!(on("a100-40gb", 2, &yaml).unwrap(), "2 of (7 x 1g.5gb)");
    assert_eq!(on("h100-80gb", 2, &yaml).unwrap(), "1 whole, 1 of (7 x 1g.10gb)");
    assert!(on("h200-141gb", 2, &yaml).unwrap_err().contains("none of its rules"));
}

#[test]
fn config_map_is_found_among_other_documents_and_in_a_list() {
    let config = "version: v1\nmig-configs: {x: [{devices: all, mig-enabled: false}]}";
    let map = json!({ "kind": "ConfigMap", "data": { "config-default.yaml": config } });
    let clients =
        json!({ "kind": "ConfigMap", "data": { "clients.yaml": "systemd-services: []" } });
    let daemon = json!({ "kind": "DaemonSet", "spec": { "template": {} } });

    for file in [
        format!("---\n{daemon}\n---\n{map}\n---\n{clients}\n---\n"),
        format!("\u{feff}# NVIDIA\r\n{map}\r\n---\r\n{daemon}\r\n"),
        json!({ "kind": "List", "items": [clients, map] }).to_string(),
    ] {
        assert_eq!(import(&file, None).unwrap().file, import(config, None).unwrap().file);
    }
}

#[test]
fn entry_for_mig_manager_names_every_gpu_and_no_zero_count() {
    let sliced = CardLayout::sliced([("1g.10gb", 7), ("2g.20gb", 0)]);
    let layout = NodeLayout(vec![CardLayout::Whole, sliced, CardLayout::Whole]);

    let expected = json!([
        { "devices": [0, 2], "mig-enabled": false },
        { "devices": [1], "mig-enabled": true, "mig-devices": { "1g.10gb": 7 } },
    ]);
    assert_eq!(json!(Entry::of(&layout)), expected);
}

#[test]
fn every_preset_is_guessed_from_its_devices() {
    for model in GpuModel::all() {
        for name in NodeLayout::preset_names(model).filter(|name| name != "all-enabled") {
            let layout = NodeLayout::preset(&name, model, 8).unwrap();
            assert_eq!(NodeLayout::guess(&layout.devices(), model, 8), Some(layout), "{name}");
        }
    }
}
