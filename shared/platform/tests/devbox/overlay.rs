//! The operator's pod template.

use super::*;

const PROFILING: &str = "
metadata:
  labels: { team: research }
spec:
  tolerations:
    - { key: dedicated, operator: Exists }
  volumes:
    - name: data
      persistentVolumeClaim: { claimName: datasets }
    - name: shm
      emptyDir: { medium: Memory, sizeLimit: 64Gi }
  containers:
    - name: gpu-dev
      env:
        - { name: MAX_JOBS, value: 4 }
      volumeMounts:
        - { name: data, mountPath: /data, subPath: a }
        - { name: data, mountPath: /models, subPath: b }
      securityContext:
        capabilities: { add: [SYS_ADMIN, NET_RAW] }
    - { name: exporter, image: exporter }
";

fn with_overlay(yaml: &str) -> Case {
    Case::new().with(|case| case.overlay = Some(yaml.into()))
}

#[test]
fn overlay_adds_and_overrides_by_name() {
    let case = with_overlay(PROFILING);

    let pod = case.made().at(POD);

    assert_eq!(pod["metadata"]["labels"]["team"], "research");
    assert_eq!(pod["metadata"]["labels"]["app"], "gpu-dev-pod");
    assert_eq!(pod["spec"]["tolerations"], json!(case.template().tolerations()));
    assert_eq!(pod["spec"]["tolerations"][1]["key"], "dedicated");
    assert_eq!(named(&pod["spec"]["volumes"], "shm")["emptyDir"]["sizeLimit"], "64Gi");
    let container = &pod["spec"]["containers"][0];
    assert_eq!(named(&container["env"], "MAX_JOBS")["value"], "4");
    assert_eq!(named(&container["env"], "GPU_DEV_USER_ID")["value"], "ada");
    let mounts = container["volumeMounts"].as_array().unwrap();
    assert_eq!(mounts.iter().filter(|mount| mount["name"] == "data").count(), 2);
    let capabilities = json!({ "add": ["SYS_ADMIN", "NET_RAW"], "drop": ["MKNOD"] });
    assert_eq!(container["securityContext"]["capabilities"], capabilities);
    assert_eq!(
        named(&pod["spec"]["containers"][1]["env"], "NVIDIA_VISIBLE_DEVICES")["value"],
        "void"
    );
}

#[test]
fn way_of_saving_makes_no_difference() {
    let clean = with_overlay(PROFILING).made().at(POD);
    let saved = [
        PROFILING.replace('\n', "\r\n"),
        format!("\u{feff}{PROFILING}\n\n"),
        format!("---\napiVersion: v1\nkind: Pod{PROFILING}"),
    ];
    for yaml in saved {
        assert_eq!(with_overlay(&yaml).made().at(POD), clean, "{yaml}");
    }
    for empty in ["", "{}", "# nothing yet\n", "spec: {}", "spec:\n"] {
        assert_eq!(with_overlay(empty).made().at(POD), Case::new().made().at(POD), "{empty}");
    }
}

#[test]
fn bad_overlay_is_refused_with_its_cause() {
    let in_box = |field: &str| format!("spec: {{ containers: [{{ name: gpu-dev, {field} }}] }}");
    let table = [
        ("- a list".into(), "must be a pod template"),
        ("tolerations: []".into(), "tolerations is not a field"),
        ("spec: { volumes: 3 }".into(), "line 1"),
        ("metadata: { name: x }".into(), "only labels and annotations"),
        ("metadata: { labels: { app: x } }".into(), "gpuslice sets 'app'"),
        ("spec: { hostNetwork: true }".into(), "GPUSLICE_HOST_NETWORK"),
        ("spec: { nodeSelector: { a: b } }".into(), "gpuslice chooses the node"),
        ("spec: { volumes: [{ name: gpuslice-home }] }".into(), "rename 'gpuslice-home'"),
        ("spec: { containers: [{ name: main }] }".into(), "name it 'gpu-dev'"),
        (in_box("volumeMount: []"), "spec.containers[0].volumeMount is not a field"),
        (in_box("image: x"), "GPUSLICE_IMAGE"),
        (in_box("resources: { limits: { cpu: 1 } }"), "resources cannot be set"),
        (in_box("securityContext: { runAsUser: 5 }"), "runAsUser cannot be set"),
        (in_box("env: [{ name: NVIDIA_VISIBLE_DEVICES, value: all }]"), "sets the variable"),
        (in_box("volumeMounts: [{ name: data, mountPath: /data }]"), "not in spec.volumes"),
        (in_box("volumeMounts: [{ name: shm, mountPath: /home/dev/ }]"), "choose another path"),
    ];
    for (yaml, cause) in table {
        let error = Template::new(&Settings::default(), Some(&yaml)).unwrap_err();
        assert!(format!("{error:#}").contains(cause), "{yaml}: {error:#}");
    }
}
