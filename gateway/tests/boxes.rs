//! Which pods the gateway connects to, against a scripted API server.

use std::convert::Infallible;

use gpuslice_gateway::boxes::{BoxName, Boxes, Cluster};
use kube::client::Body;
use serde_json::{Value, json};

fn pod(name: &str) -> Value {
    json!({
        "kind": "Pod", "apiVersion": "v1",
        "metadata": { "name": name, "labels": { "gpuslice/reservation": "1a2b3c4d-1" } },
        "spec": { "containers": [] },
        "status": { "phase": "Running", "podIP": "192.0.2.7" },
    })
}

fn with(mut object: Value, section: &str, field: &str, value: Value) -> Value {
    object[section][field] = value;
    object
}

fn service(target_port: u16) -> Value {
    json!({
        "kind": "Service", "apiVersion": "v1", "metadata": { "name": "gpu-dev-1a2b3c4d-ssh" },
        "spec": { "ports": [{ "port": 22, "targetPort": target_port }] },
    })
}

async fn find(name: &str, objects: Vec<Value>) -> Option<String> {
    let api = tower::service_fn(move |request: http::Request<Body>| {
        let path = request.uri().path().strip_prefix("/api/v1/namespaces/boxes/").unwrap();
        let is_at = |object: &&Value| {
            let (kind, name) = (object["kind"].as_str().unwrap(), &object["metadata"]["name"]);
            path == format!("{}s/{}", kind.to_lowercase(), name.as_str().unwrap())
        };
        let (status, body) = match objects.iter().find(is_at) {
            Some(object) => (200, object.clone()),
            None if path == "pods" => (200, json!({ "metadata": {}, "items": objects })),
            None => (404, json!({ "status": "Failure", "reason": "NotFound", "code": 404 })),
        };
        let response = http::Response::builder().status(status);
        let response = response.body(Body::from(body.to_string().into_bytes())).unwrap();
        async { Ok::<_, Infallible>(response) }
    });
    let cluster = Cluster::new(kube::Client::new(api, "default"), "boxes");
    let found = cluster.find(&BoxName::parse(name).unwrap()).await.unwrap();
    found.map(|address| address.to_string())
}

#[tokio::test]
async fn a_live_box_is_found_by_its_name_in_any_case() {
    let found = find("GPU-dev-1A2b3c4d", vec![pod("gpu-dev-1a2b3c4d")]).await;

    assert_eq!(found.as_deref(), Some("192.0.2.7:22"));
}

#[tokio::test]
async fn a_group_member_is_found_with_or_without_its_rank_and_by_no_shorter_name() {
    let member = || vec![pod("gpu-dev-1a2b3c4d-12")];

    assert!(find("gpu-dev-1a2b3c4d-12", member()).await.is_some());
    assert!(find("gpu-dev-1a2b3c4d", member()).await.is_some());
    for other in ["gpu-dev-1a2b3c4", "gpu-dev-", "gpu-dev-1a2b3c4d-1"] {
        assert_eq!(find(other, member()).await, None, "{other}");
    }
}

#[tokio::test]
async fn a_pod_that_is_no_live_box_is_not_found() {
    let changes = [
        ("metadata", "labels", json!({ "app": "gpu-dev-pod" })),
        ("metadata", "deletionTimestamp", json!("2027-01-02T12:00:00Z")),
        // A pod that has stopped still shows the address that it has given back.
        ("status", "phase", json!("Failed")),
        ("status", "phase", json!("Pending")),
        ("status", "podIP", Value::Null),
    ];
    for (section, field, value) in changes {
        let pod = with(pod("gpu-dev-1a2b3c4d"), section, field, value);
        assert_eq!(find("gpu-dev-1a2b3c4d", vec![pod]).await, None, "{field}");
    }
}

#[tokio::test]
async fn a_box_on_the_host_network_never_leads_to_its_nodes_sshd() {
    let name = "gpu-dev-1a2b3c4d";
    let pod = || with(pod(name), "spec", "hostNetwork", json!(true));

    assert_eq!(find(name, vec![pod(), service(31234)]).await.as_deref(), Some("192.0.2.7:31234"));
    assert_eq!(find(name, vec![pod(), service(22)]).await, None);
    assert_eq!(find(name, vec![pod()]).await, None);
}

#[test]
fn only_a_plain_box_name_is_looked_up() {
    let long = format!("gpu-dev-{}", "a".repeat(56));
    for host in ["", "localhost", "192.0.2.7", "gpu-dev-a.b", "gpu-dev-a/log", "gpu-dev-\n", &long]
    {
        assert_eq!(BoxName::parse(host), None, "{host:?}");
    }
}
