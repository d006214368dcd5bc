//! What an active row says about getting into its box.

use gpuslice_core::catalog::Catalog;
use gpuslice_core::dev_box::DevBox;
use gpuslice_core::reservation::{Reservation, State};
use gpuslice_platform::settings::Settings;
use gpuslice_platform::wire::row::Rows;
use serde_json::{Value, from_value, json};

use crate::{NOON, request};

fn active(message: Value, gateway: Option<&str>) -> Reservation {
    let placement = json!({
        "node": "gpu-1", "zone": "a", "address": "192.0.2.1", "kind": "gpu", "count": 1,
        "grant": { "resource": "nvidia.com/gpu" }, "requests": {},
        "cpu_limit_millis": 1, "memory_limit_mib": 1, "whole_node": false,
    });
    let running = json!({
        "placement": placement, "ports": { "ssh": 31000, "jupyter": 31001 }, "gateway": gateway,
        "claimed": 0, "launched": 0, "expires": 0,
    });
    let queued = Reservation::queued(request(message).unwrap());
    let state = State::Active(from_value(running).unwrap());
    let dev_box = DevBox { applied: queued.dev_box.wanted.clone(), ..queued.dev_box.clone() };
    Reservation { state, dev_box, ..queued }
}

fn with_rows<T>(act: impl FnOnce(Rows<'_>) -> T) -> T {
    act(Rows { settings: &Settings::default(), catalog: &Catalog::builtin() })
}

#[test]
fn the_command_needs_only_ssh_and_has_one_at_sign() {
    let row = with_rows(|rows| rows.render(&active(json!({}), Some("gw.example:443"))));

    assert_eq!(
        row["ssh_command"],
        "ssh -o StrictHostKeyChecking=accept-new -o 'ProxyCommand=ssh \
         -o StrictHostKeyChecking=accept-new -W %h:%p -p 443 gw.example' dev@gpu-dev-0a1b2c3d"
    );
    assert!(!row.contains_key("fqdn"));
}

#[test]
fn only_submit_gets_an_fqdn_and_is_told_what_it_needs() {
    let submitted = active(json!({ "source_command": "submit" }), Some("gw.example"));

    let row = with_rows(|rows| rows.render(&submitted));

    assert_eq!(row["fqdn"], "gpu-dev-0a1b2c3d.run-gpuslice-setup-first.invalid");
    assert!(row["current_detailed_status"].as_str().unwrap().contains("gpuslice setup"));
}

#[test]
fn a_box_that_started_with_no_gateway_or_another_is_given_this_one() {
    let with_jupyter = |gateway| active(json!({ "jupyter_enabled": true }), gateway);
    for old in [None, Some("old.example")] {
        let mut moved = with_jupyter(Some("new.example"));

        let update = with_rows(|rows| rows.change(&with_jupyter(old), &mut moved, NOON)).unwrap();

        assert!(update.set["ssh_command"].as_str().unwrap().contains("%h:%p new.example'"));
        assert_eq!(update.set["jupyter_url"], "gpuslice jupyter 0a1b2c3d");
        assert_eq!((update.set.len(), update.remove.len()), (2, 0));
    }
}
