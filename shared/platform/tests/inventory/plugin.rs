use gpuslice_core::catalog::Catalog;
use gpuslice_core::fleet::{Devices, Strategy};
use serde_json::json;

use crate::cluster::*;

const SMALL: &str = "nvidia.com/mig-1g.10gb";
const CONFIG: &str = "nvidia.com/mig.config";
const STATE: &str = "nvidia.com/mig.config.state";
const STRATEGY: &str = "nvidia.com/mig.strategy";
const PRODUCT: &str = "nvidia.com/gpu.product";
const MANAGER: (&str, &str) = ("nvidia.com/gpu.deploy.mig-manager", "true");
const PLUGIN: &str = "nvidia.com/gpu.deploy.device-plugin";
const ON_DEMAND: (&str, &str) = ("gpuslice/slicing", "on-demand");

fn h100(labels: Pairs<'_>, resources: Pairs<'_>) -> Cluster {
    Cluster::of(node("h100", labels, resources))
}

fn overriding(resource: &str, mut cluster: Cluster) -> Cluster {
    let entry = "profile: 1g.10gb,";
    let yaml = include_str!("../../../core/catalog.yaml");
    cluster.catalog =
        Catalog::parse(&yaml.replace(entry, &format!("{entry} resource: {resource},"))).unwrap();
    cluster
}

#[track_caller]
fn sold(cluster: &Cluster) -> Vec<String> {
    let node = cluster.node();
    assert_eq!(node.withheld, None);
    let Devices::Counted(stock) = node.devices else { panic!("it has a device plugin") };
    stock
        .iter()
        .map(|line| format!("{} x {} as {}", line.usable, line.kind, line.resource))
        .collect()
}

#[test]
fn plain_node_offers_whole_gpus_and_slices_side_by_side() {
    let cluster = h100(&[], &[(GPU, "6"), (SMALL, "14"), ("nvidia.com/mig-3g.40gb", "0")]);

    let expected = ["6 x whole GPU as nvidia.com/gpu", "14 x 1g.10gb as nvidia.com/mig-1g.10gb"];
    assert_eq!(sold(&cluster), expected);
    assert_eq!((cluster.node().gpus, cluster.node().notes), (8, vec![]));
}

#[test]
fn single_strategy_slices_are_never_sold_as_whole_gpus() {
    let discovered =
        [(PRODUCT, "NVIDIA-H100-80GB-HBM3-MIG-7g.80gb"), ("nvidia.com/gpu.count", "8")];
    let configured = [(STRATEGY, "single"), (CONFIG, "all-7g.80gb")];
    for labels in [discovered, configured] {
        assert_eq!(sold(&h100(&labels, &[(GPU, "8")])), ["8 x 7g.80gb as nvidia.com/gpu"]);
    }
    let unsliced = [(STRATEGY, "single"), (PRODUCT, "NVIDIA-H100-80GB-HBM3")];
    assert_eq!(sold(&h100(&unsliced, &[(GPU, "8")])), ["8 x whole GPU as nvidia.com/gpu"]);
}

#[test]
fn override_is_the_only_resource_that_counts() {
    let both = h100(&[], &[("nvidia.com/small", "4"), (SMALL, "16")]);
    let cluster = overriding("nvidia.com/small", both);

    assert_eq!(sold(&cluster), ["4 x 1g.10gb as nvidia.com/small"]);
    cluster.assert_noted(SMALL);
}

#[test]
fn override_to_the_gpu_resource_sells_no_device_as_two_kinds() {
    let sells = |labels| sold(&overriding(GPU, h100(labels, &[(GPU, "8")])));

    assert_eq!(sells(&[]), ["8 x 1g.10gb as nvidia.com/gpu"]);
    assert_eq!(sells(&[(PRODUCT, "NVIDIA-H100-80GB-HBM3")]), ["8 x whole GPU as nvidia.com/gpu"]);
    assert_eq!(sells(&[(CONFIG, "all-disabled")]), ["8 x whole GPU as nvidia.com/gpu"]);
}

#[test]
fn unhealthy_device_is_not_counted() {
    let mut node = node("h100", &[], &[(GPU, "7")]);
    node["status"]["capacity"][GPU] = json!("8");
    let cluster = Cluster::of(node);

    assert_eq!(sold(&cluster), ["7 x whole GPU as nvidia.com/gpu"]);
    cluster.assert_noted("1 of its 8 nvidia.com/gpu are unhealthy");
}

#[test]
fn node_whose_labels_and_devices_disagree_is_withheld_with_the_reason() {
    let whole: Pairs<'_> = &[(GPU, "8")];
    let cases: [(Pairs<'_>, Pairs<'_>, &str); 17] = [
        (&[(STATE, "pending")], whole, "is applying"),
        (&[(STATE, "success"), (PLUGIN, "paused-for-mig-change")], whole, "plugin is paused"),
        (&[(STATE, "rebooting")], whole, "rebooting"),
        (&[(STATE, "failed"), (CONFIG, "odd")], whole, "failed to apply its layout odd"),
        (&[(PRODUCT, "NVIDIA-H100-MIG-INVALID")], whole, "invalid under the single strategy"),
        (&[(PRODUCT, "NVIDIA-A100-MIG-1g.5gb")], whole, "no profile of h100"),
        (&[("nvidia.com/gpu.slices.gi", "7")], whole, "are slices"),
        (&[(CONFIG, "all-balanced"), (STATE, "success")], whole, "gives 0 x whole GPU"),
        (&[(CONFIG, "all-1g.10gb"), (STRATEGY, "none")], whole, "gives 0 x whole GPU"),
        (&[(CONFIG, "all-disabled")], &[(SMALL, "7")], "gives 0 x 1g.10gb"),
        (&[(STRATEGY, "single")], &[(SMALL, "7")], "strategy 'single'"),
        (&[("nvidia.com/mig-1g.10gb.count", "7")], &[(SMALL, "14")], "count says 7"),
        (&[], &[(GPU, "8"), (SMALL, "1")], "more than its 8 GPUs can hold"),
        (&[], &[(SMALL, "57")], "more than its 8 GPUs can hold"),
        (&[], &[(SMALL, "1"), ("nvidia.com/mig-3g.40gb", "16")], "more than its 8 GPUs"),
        (&[], &[(GPU, "32")], "more than its 8 GPUs can hold"),
        (&[], &[(GPU, "0")], "is its device plugin running?"),
    ];
    for (labels, resources, cause) in cases {
        h100(labels, resources).assert_withheld(cause);
    }
}

#[test]
fn replicas_are_never_sold_but_exclusive_devices_beside_them_are() {
    for sign in [
        ("nvidia.com/mig-1g.10gb.replicas", "2"),
        ("nvidia.com/mig-1g.10gb.sharing-strategy", "time-slicing"),
        ("nvidia.com/mig-1g.10gb.product", "NVIDIA-H100-80GB-HBM3-MIG-1g.10gb-SHARED"),
    ] {
        let cluster = h100(&[sign], &[(GPU, "6"), (SMALL, "8")]);
        assert_eq!(sold(&cluster), ["6 x whole GPU as nvidia.com/gpu"]);
        cluster.assert_noted("replicas");
    }
    h100(&[("nvidia.com/gpu.sharing-strategy", "mps")], &[(GPU, "8")]).assert_withheld("replicas");
    h100(&[], &[("nvidia.com/gpu.shared", "16")]).assert_withheld("replicas");
}

#[test]
fn node_is_sliced_on_demand_only_where_that_is_allowed_and_can_work() {
    let whole: Pairs<'_> = &[(GPU, "8")];
    let a100 = |labels| Cluster::of(node("a100", labels, whole));
    let strategy = |cluster: Cluster| cluster.node().on_demand;

    assert_eq!(strategy(h100(&[], whole)), None);
    assert_eq!(strategy(h100(&[ON_DEMAND, MANAGER], whole)), Some(Strategy::Mixed));
    assert_eq!(
        strategy(h100(&[ON_DEMAND, MANAGER, (STRATEGY, "single")], whole)),
        Some(Strategy::Single)
    );
    assert_eq!(
        strategy(a100(&[ON_DEMAND, MANAGER, ("gpuslice/allow-reset", "true")])),
        Some(Strategy::Mixed)
    );
    for (cluster, cause) in [
        (h100(&[ON_DEMAND], whole), "runs no mig-manager"),
        (a100(&[ON_DEMAND, MANAGER]), "gpuslice/allow-reset=true"),
        (h100(&[ON_DEMAND, MANAGER, (STRATEGY, "none")], whole), "offers no slices"),
        (
            h100(&[ON_DEMAND, MANAGER], whole).pod(pod(&[("nvidia.com/gpu.shared", "1")])),
            "another workload",
        ),
    ] {
        cluster.assert_noted(cause);
        assert_eq!(strategy(cluster), None);
    }
}
