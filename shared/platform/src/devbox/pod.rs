//! The pod of a box.

use gpuslice_core::plan::Grant;
use serde_json::{Map, Value, json};

use super::parts::{PEER_PORTS, claim_name, headless_name};
use super::{HOST_PEER_PORT, MASTER_PORT, MULTINODE_LABEL, Spec, Template};
use crate::objects::BOX_CONTAINER;
use crate::ports::{Fault, Result};

/// Holds the pod back from the scheduler until all that it needs exists.
pub const GATE: &str = "gpuslice/provisioning";
/// The default image has sshd and a shell here, built to run in any other image.
pub const TOOLKIT: &str = "/opt/gpuslice";
/// The init containers of a box with its user's own image. The first runs the default image.
pub const TOOLKIT_CONTAINER: &str = "gpuslice-toolkit";
pub const WORKSPACE_CONTAINER: &str = "gpuslice-workspace";
const SCRIPTS: &str = "/etc/gpuslice/box";
const STATE: &str = "/run/gpuslice";
const SHM_MIB: u64 = 8192;
/// Libraries size their thread pools by the node's cores unless these say otherwise.
const THREAD_VARIABLES: [&str; 4] =
    ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_MAX_THREADS"];
/// Builds run this many compilers at once, and each may need [`COMPILER_MIB`] of memory.
const JOB_VARIABLES: [&str; 2] = ["MAX_JOBS", "CMAKE_BUILD_PARALLEL_LEVEL"];
const COMPILER_MIB: u64 = 4096;

/// A volume of the box: its name, where it is mounted, and its source.
type Volume = (&'static str, &'static str, Value);

impl Template {
    /// The pod, behind its gate. `claims` is how many ResourceClaims it has.
    pub(super) fn pod(&self, spec: Spec<'_>, claims: usize) -> Result<Value> {
        let default_image = self.image.as_deref().ok_or_else(|| {
            Fault::Denied(
                "no dev image is configured; ask the operator to set GPUSLICE_IMAGE".into(),
            )
        })?;
        let request = &spec.reservation.request;
        let own_image = request.options.image.as_deref().filter(|image| *image != default_image);
        let volumes = volumes(spec, own_image.is_some());
        let mut container = self.container(spec, own_image.unwrap_or(default_image), &volumes);
        let sources = volumes.into_iter().map(|(name, _, mut source)| {
            source["name"] = name.into();
            source
        });
        let node = json!({
            "key": "metadata.name", "operator": "In", "values": [spec.placement.node],
        });
        let mut pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {
                "name": spec.pod_name(),
                "labels": spec.labels(),
                "annotations": {
                    "gpu-dev-user-id": request.user,
                    "karpenter.sh/do-not-disrupt": "true",
                    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
                },
            },
            "spec": {
                "schedulingGates": [{ "name": GATE }],
                "affinity": { "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": {
                    "nodeSelectorTerms": [{ "matchFields": [node] }],
                }}},
                "tolerations": self.tolerations,
                "restartPolicy": "Always",
                "terminationGracePeriodSeconds": self.grace.as_secs().max(1),
                "serviceAccountName": "gpu-dev-pod-sa",
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "securityContext": { "seccompProfile": { "type": "RuntimeDefault" } },
                "volumes": Value::from_iter(sources),
            },
        });
        if let Some(claim) = spec.home_claim {
            pod["metadata"]["annotations"]["gpu-dev-volume-id"] = claim.into();
        }
        if let Some(image) = own_image {
            pod["spec"]["initContainers"] = adapters(default_image, image);
        }
        if claims > 0 {
            let alias = |index| format!("gpus-{index}");
            container["resources"]["claims"] =
                (0..claims).map(|index| json!({ "name": alias(index) })).collect();
            pod["spec"]["resourceClaims"] = (0..claims)
                .map(|index| json!({ "name": alias(index), "resourceClaimName": claim_name(spec, index) }))
                .collect();
        }
        if let Some(leader) = spec.peers.first() {
            pod["metadata"]["labels"][MULTINODE_LABEL] = leader.as_str().into();
        }
        if self.on_host_network(spec) {
            pod["spec"]["hostNetwork"] = true.into();
            pod["spec"]["dnsPolicy"] = "ClusterFirstWithHostNet".into();
            if !spec.peers.is_empty() {
                // The only fixed ports. Declared, they keep the scheduler from doubling them up.
                let port = |port| json!({ "containerPort": port, "hostPort": port });
                container["ports"] = [HOST_PEER_PORT, MASTER_PORT].map(port).into();
            }
        } else if !spec.peers.is_empty() {
            let range = format!("{} {}", PEER_PORTS.start(), PEER_PORTS.end());
            pod["spec"]["securityContext"]["sysctls"] =
                json!([{ "name": "net.ipv4.ip_local_port_range", "value": range }]);
        }
        pod["spec"]["containers"] = Value::Array(vec![container]);
        self.overlay.apply(&mut pod);
        Ok(pod)
    }

    fn container(&self, spec: Spec<'_>, image: &str, volumes: &[Volume]) -> Value {
        let ready = format!("{SCRIPTS}/ready.sh");
        let start = format!("{SCRIPTS}/start.sh");
        let mut container = json!({
            "name": BOX_CONTAINER,
            "image": image,
            "env": self.variables(spec),
            "resources": resources(spec),
            "securityContext": unprivileged_root(),
            "volumeMounts": Value::from_iter(volumes.iter().map(|(name, path, _)| mount(name, path))),
            // The passes give up on a slow start; the kubelet should not do so first.
            "startupProbe": {
                "exec": { "command": [ready, "first"] },
                "periodSeconds": 1, "timeoutSeconds": 20, "failureThreshold": 3600,
            },
            "readinessProbe": {
                "exec": { "command": [ready] }, "periodSeconds": 10, "timeoutSeconds": 20,
            },
        });
        let options = &spec.reservation.request.options;
        if options.preserve_entrypoint && options.image.is_some() {
            container["lifecycle"] =
                json!({ "postStart": { "exec": { "command": [start, "beside"] } } });
            // Many images' command is a shell, which would exit at once without a terminal.
            container["stdin"] = true.into();
            container["tty"] = true.into();
        } else {
            container["command"] = json!([start]);
        }
        container
    }

    fn variables(&self, spec: Spec<'_>) -> Value {
        let (request, placement) = (&spec.reservation.request, spec.placement);
        let gpus = if placement.grant == Grant::Slot { 0 } else { placement.count };
        let mut variables = vec![
            variable("GPU_DEV_USER_ID", &request.user),
            variable("GPU_DEV_RESERVATION_ID", &request.id),
            variable("GPU_DEV_GITHUB_USER", &request.github_user),
            variable("GPU_DEV_GPU_TYPE", &request.ask.sku),
            variable("GPU_DEV_GPU_COUNT", gpus),
            variable("GPU_DEV_RECREATE_ENV", request.options.recreate_env),
            variable("GPU_DEV_FAST_CACHE", request.options.fast_cache),
            variable("AWS_ROLE_SESSION_NAME", &request.user),
        ];
        variables.extend(request.options.git_ref.iter().map(|name| variable("GPU_DEV_REF", name)));
        let threads = (placement.cpu_limit_millis / 1000).max(1);
        variables.extend(THREAD_VARIABLES.map(|name| variable(name, threads)));
        let jobs =
            (placement.requests.cpu_millis / 1000).min(placement.memory_limit_mib / COMPILER_MIB);
        variables.extend(JOB_VARIABLES.map(|name| variable(name, jobs.max(1))));
        let scratch = Some(placement.requests.scratch_mib).filter(|mib| *mib > 0);
        variables.extend(scratch.map(|mib| variable("GPU_DEV_SCRATCH_MIB", mib)));
        // The device plugin grants GPUs through this very variable, and the pod's value would win.
        if !matches!(placement.grant, Grant::Resource(_)) {
            variables.push(no_gpus());
        }
        if let Some(rank) = spec.rank() {
            let pods = spec.peer_pod_names();
            let host = |pod| format!("{}.{}.svc.cluster.local", headless_name(pod), self.namespace);
            let hosts: Vec<_> = pods.iter().map(String::as_str).map(host).collect();
            variables.extend([
                variable("MULTINODE_HOSTS", hosts.join(",")),
                variable("MULTINODE_PEER_PODS", pods.join(",")),
                variable("MULTINODE_RANK", rank),
                variable("MULTINODE_SIZE", hosts.len()),
                variable("MASTER_ADDR", &hosts[0]),
                variable("MASTER_PORT", MASTER_PORT),
                // Open MPI does not take ephemeral ports: it counts up from 1024.
                variable("OMPI_MCA_btl_tcp_port_min_v4", PEER_PORTS.start()),
                variable("OMPI_MCA_btl_tcp_port_range_v4", PEER_PORTS.len() - 1),
            ]);
        }
        variables.into()
    }
}

/// Kubernetes expands `$(NAME)` in a value, and turns `$$` into `$`.
fn variable(name: &str, value: impl ToString) -> Value {
    json!({ "name": name, "value": value.to_string().replace('$', "$$") })
}

/// CUDA images ask NVIDIA's runtime for every GPU of the node, unless told otherwise.
pub fn no_gpus() -> Value {
    variable("NVIDIA_VISIBLE_DEVICES", "void")
}

/// sshd and sudo need root, whatever the image's user is. Forging packets and devices does not.
fn unprivileged_root() -> Value {
    json!({ "runAsUser": 0, "runAsGroup": 0, "capabilities": { "drop": ["NET_RAW", "MKNOD"] } })
}

fn mount(name: &str, path: &str) -> Value {
    json!({ "name": name, "mountPath": path })
}

fn resources(spec: Spec<'_>) -> Value {
    let placement = spec.placement;
    let needs = placement.requests;
    let mut devices = Map::new();
    if let Grant::Resource(resource) = &placement.grant {
        devices.insert(resource.clone(), placement.count.to_string().into());
    }
    if needs.efa_cards > 0 {
        devices.insert("vpc.amazonaws.com/efa".into(), needs.efa_cards.to_string().into());
    }
    if needs.hugepages_mib > 0 {
        devices.insert("hugepages-2Mi".into(), format!("{}Mi", needs.hugepages_mib).into());
    }
    // A box that fills its node's disk is then the one that is evicted.
    if needs.scratch_mib > 0 {
        devices.insert("ephemeral-storage".into(), format!("{}Mi", needs.scratch_mib).into());
    }
    let with = |cpu_millis: u64, memory_mib: u64| {
        let mut all = devices.clone();
        all.insert("cpu".into(), format!("{cpu_millis}m").into());
        all.insert("memory".into(), format!("{memory_mib}Mi").into());
        all
    };
    json!({
        "requests": with(needs.cpu_millis, needs.memory_mib),
        "limits": with(placement.cpu_limit_millis, placement.memory_limit_mib),
    })
}

fn volumes(spec: Spec<'_>, own_image: bool) -> Vec<Volume> {
    let scratch = || json!({ "emptyDir": {} });
    let claim = |name: &str| json!({ "persistentVolumeClaim": { "claimName": name } });
    let secret = |name: String| json!({ "secret": { "secretName": name, "defaultMode": 0o555 } });
    // Shared memory counts against the limit, and must leave room for the container to restart.
    let shm_size = format!("{}Mi", SHM_MIB.min(spec.placement.memory_limit_mib / 2));
    let mut volumes = vec![
        ("gpuslice-box", SCRIPTS, secret(spec.secret_name())),
        ("gpuslice-state", STATE, scratch()),
        ("gpuslice-home", "/home/dev", spec.home_claim.map_or_else(scratch, claim)),
        ("workspace", "/workspace", scratch()),
        ("shm", "/dev/shm", json!({ "emptyDir": { "medium": "Memory", "sizeLimit": shm_size } })),
    ];
    if let Some(name) = spec.shared_claim {
        volumes.push(("gpuslice-shared", "/shared-personal", claim(name)));
    }
    if let Some(name) = spec.group_name() {
        volumes.push(("gpuslice-group", "/etc/gpuslice/group", secret(name)));
    }
    if spec.placement.requests.hugepages_mib > 0 {
        let pages = json!({ "emptyDir": { "medium": "HugePages" } });
        volumes.push(("gpuslice-hugepages", "/dev/hugepages", pages));
    }
    if own_image {
        volumes.push(("gpuslice-toolkit", TOOLKIT, scratch()));
    }
    volumes
}

/// The init containers that fit a user's own image out as a box.
fn adapters(default_image: &str, image: &str) -> Value {
    let step = |name: &str, image: &str, command: Value, mounts: Vec<Value>| {
        json!({
            "name": name,
            "image": image,
            "command": command,
            "env": [no_gpus()],
            "securityContext": unprivileged_root(),
            "volumeMounts": mounts,
        })
    };
    json!([
        step(
            TOOLKIT_CONTAINER,
            default_image,
            json!([format!("{TOOLKIT}/bin/cp"), "-a", format!("{TOOLKIT}/."), "/mnt/toolkit"]),
            vec![mount("gpuslice-toolkit", "/mnt/toolkit")],
        ),
        step(
            WORKSPACE_CONTAINER,
            image,
            json!([format!("{SCRIPTS}/keep-workspace.sh")]),
            vec![
                mount("gpuslice-toolkit", TOOLKIT),
                mount("gpuslice-box", SCRIPTS),
                mount("gpuslice-state", STATE),
                mount("workspace", "/mnt/gpuslice-workspace"),
            ],
        ),
    ])
}
