//! A node whose DRA driver makes slices as they are claimed, and the scheduler's part in that.

use std::rc::Rc;

use gpuslice_core::geometry::Footprint;
use gpuslice_platform::ports::Kind;
use serde_json::{Map, Value, json};

use crate::cluster::{all, name_of};
use crate::nodes;
use crate::world::World;

const DRIVER: &str = "gpu.nvidia.com";
const NODE: &str = "dynamic";
const CARDS: u32 = 2;
/// An H100's profiles that the catalog sells, each with the memory slices that it can take.
const PLACEMENTS: [(&str, &[Footprint]); 2] =
    [("1g.10gb", &[1, 2, 4, 8, 16, 32, 64]), ("3g.40gb", &[0x0f, 0xf0])];

struct Device {
    card: u32,
    /// None for the whole GPU.
    profile: Option<&'static str>,
    footprint: Footprint,
}

fn devices() -> impl Iterator<Item = Device> {
    (0..CARDS).flat_map(|card| {
        let slices = PLACEMENTS.iter().flat_map(move |(profile, footprints)| {
            footprints.iter().map(move |&footprint| Device {
                card,
                profile: Some(profile),
                footprint,
            })
        });
        slices.chain([Device { card, profile: None, footprint: 0xff }])
    })
}

impl Device {
    fn name(&self) -> String {
        match self.profile {
            Some(profile) => format!(
                "gpu-{}-mig-{}-{}",
                self.card,
                profile.replace('.', ""),
                self.footprint.trailing_zeros()
            ),
            None => format!("gpu-{}", self.card),
        }
    }

    fn counters(&self) -> Value {
        let taken = (0..8).filter(|slice| self.footprint >> slice & 1 == 1);
        let counters =
            taken.map(|slice| (format!("memory-slice-{slice}"), json!({ "value": "1" })));
        Map::from_iter(counters).into()
    }

    fn attributes(&self) -> Vec<(&'static str, String)> {
        let card = format!("GPU-{}", self.card);
        match self.profile {
            Some(profile) => {
                vec![("type", "mig".into()), ("parentUUID", card), ("profile", profile.into())]
            }
            None => vec![("type", "gpu".into()), ("uuid", card)],
        }
    }

    /// The claims' CEL expressions are nothing but tests for equality.
    fn matches(&self, expression: &str) -> bool {
        let has = |(name, value): &(&str, String)| {
            expression.contains(&format!(".{name} == \"{value}\""))
        };
        self.attributes()[1..].iter().all(has)
    }
}

pub fn add_node(world: &Rc<World>) {
    nodes::add(
        world,
        NODE,
        "h100",
        &[].into(),
        json!({ "nvidia.com/gpu.count": CARDS.to_string() }),
    );
    let set_of = |device: &Device| format!("gpu-{}-counter-set", device.card);
    let listed = |device: Device| {
        let attributes = device
            .attributes()
            .into_iter()
            .map(|(name, value)| (name.into(), json!({ "string": value })));
        json!({
            "name": device.name(),
            "attributes": Map::from_iter(attributes),
            "consumesCounters": [{ "counterSet": set_of(&device), "counters": device.counters() }],
        })
    };
    let whole = devices().filter(|device| device.profile.is_none());
    let sets: Vec<_> =
        whole.map(|gpu| json!({ "name": set_of(&gpu), "counters": gpu.counters() })).collect();
    let slice = json!({
        "metadata": { "name": NODE },
        "spec": {
            "driver": DRIVER, "nodeName": NODE,
            "pool": { "name": NODE, "generation": 1, "resourceSliceCount": 1 },
            "sharedCounters": sets, "devices": devices().map(listed).collect::<Vec<_>>(),
        },
    });
    world.create(Kind::RESOURCE_SLICE.everywhere(), slice).expect("it is new");
}

/// Gives the pod's claim, if it has one, the first free devices that match. Returns whether it could.
pub fn allocate(world: &Rc<World>, pod: &Value) -> bool {
    let Some(name) = pod["spec"]["resourceClaims"][0]["resourceClaimName"].as_str() else {
        return true;
    };
    let Some(claim) = world.object(Kind::RESOURCE_CLAIM, name) else { return false };
    let mut used = [0; CARDS as usize];
    for other in all(&world.objects.borrow(), Kind::RESOURCE_CLAIM) {
        let results = other["status"]["allocation"]["devices"]["results"].as_array();
        let is_held = |device: &Device| {
            results.is_some_and(|all| all.iter().any(|it| it["device"] == device.name()))
        };
        devices().filter(is_held).for_each(|device| used[device.card as usize] |= device.footprint);
    }
    let pick = |request: &Value| {
        let expression = request["exactly"]["selectors"][0]["cel"]["expression"].as_str()?;
        let device = devices()
            .find(|it| used[it.card as usize] & it.footprint == 0 && it.matches(expression))?;
        used[device.card as usize] |= device.footprint;
        Some(json!({ "driver": DRIVER, "pool": NODE, "device": device.name() }))
    };
    let requests = claim["spec"]["devices"]["requests"].as_array().into_iter().flatten();
    let Some(results) = requests.map(pick).collect::<Option<Vec<_>>>() else { return false };
    world.note("devices allocated", || name_of(&claim).into());
    let status = json!({ "allocation": { "devices": { "results": results } }, "reservedFor": [{ "uid": pod["metadata"]["uid"] }] });
    world.amend(Kind::RESOURCE_CLAIM, &claim, json!({ "status": status }));
    true
}
