use std::fs;
use std::path::Path;
use std::process::{Command, Output};

const WORKLOAD: &str = "arrival_s,duration_s,sku,count\n0,600,h100-mig-1g,16\n0,600,h100,8\n";

fn simulate(folder: &Path, workload: &[u8], options: &[&str]) -> Output {
    fs::write(folder.join("requests.csv"), workload).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpuslice"));
    command.args(["simulate", "requests.csv", "--gpu-type", "h100", "--nodes", "1"]);
    command.args(options).env_clear().current_dir(folder).output().unwrap()
}

#[test]
fn json_and_chart_have_all_four_strategies() {
    let folder = tempfile::tempdir().unwrap();
    let utf16: Vec<_> =
        format!("\u{feff}{WORKLOAD}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let output = simulate(folder.path(), &utf16, &["--json", "--svg", "waits.svg"]);

    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let strategies = ["unsliced", "best_static", "on_demand", "dynamic_dra"];
    assert_eq!(strategies.map(|name| report[name]["served"].as_u64()), [1, 1, 2, 2].map(Some));
    // Three minutes to slice the node; then ten of use, and three to make it whole again.
    assert_eq!(report["on_demand"]["mean_wait_minutes"], (3.0 + 16.0) / 2.0);
    let chart = fs::read_to_string(folder.path().join("waits.svg")).unwrap();
    assert!(strategies.iter().chain(&["9.5 min"]).all(|text| chart.contains(text)));
}

#[test]
fn table_reports_what_never_starts_and_the_best_layout() {
    let output = simulate(tempfile::tempdir().unwrap().path(), WORKLOAD.as_bytes(), &[]);
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.contains("unsliced: 1 never start") && text.contains("1 node: "), "{text}");
}

#[test]
fn chart_never_replaces_the_workload() {
    let folder = tempfile::tempdir().unwrap();
    let output = simulate(folder.path(), WORKLOAD.as_bytes(), &["--svg", "./requests.csv"]);
    assert!(!output.status.success());
    assert_eq!(fs::read_to_string(folder.path().join("requests.csv")).unwrap(), WORKLOAD);
}
