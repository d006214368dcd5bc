//! Whether a set of slices fits on one card.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{Footprint, GpuModel, Profile, UnknownProfile};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Misfit {
    #[error(transparent)]
    Unknown(#[from] UnknownProfile),
    #[error("{profile} cannot be split into {size}c compute instances; its sizes are {sizes:?}")]
    Split { profile: String, size: u32, sizes: Vec<u32> },
    #[error("{slices} does not fit on one {model}: {cause}; remove a slice or use a smaller one")]
    Overfull { slices: String, model: String, cause: String },
}

/// The size and GPU instance of a compute instance named like `1c.3g.40gb`.
pub fn split_of(name: &str) -> Option<(u32, &str)> {
    let (size, profile) = name.split_once("c.").or(name.split_once("C."))?;
    Some((size.parse().ok()?, profile))
}

/// Such as `2 x 3g.40gb + 1g.10gb`.
pub fn spell(counts: &BTreeMap<String, u32>) -> String {
    let terms = counts.iter().map(|(name, count)| match count {
        1 => name.clone(),
        _ => format!("{count} x {name}"),
    });
    terms.collect::<Vec<_>>().join(" + ")
}

impl GpuModel {
    /// A placement on an empty card for each GPU instance that these devices need.
    pub fn fit(
        &self,
        counts: &BTreeMap<String, u32>,
    ) -> Result<Vec<(&Profile, Footprint)>, Misfit> {
        let overfull = |cause: String| Misfit::Overfull {
            slices: spell(counts),
            model: self.name.clone(),
            cause,
        };
        let short = |what: &str, needed: u64, has: u32| match needed > has.into() {
            true => Err(overfull(format!("it needs {needed} {what} slices of {has}"))),
            false => Ok(()),
        };

        let devices = counts.iter().map(|(name, &count)| Ok((self.device(name)?, count)));
        let devices = devices.collect::<Result<Vec<_>, Misfit>>()?;
        let compute = devices.iter().map(|&((_, size), count)| u64::from(size) * u64::from(count));
        short("compute", compute.sum(), self.compute_slices)?;

        let instances = gpu_instances(devices);
        let total = |of: fn(&Profile) -> u32| instances.iter().map(|p| u64::from(of(p))).sum();
        short("compute", total(|profile| profile.compute_slices), self.compute_slices)?;
        short("memory", total(Profile::memory_slices), self.memory_slices)?;
        if !media_engines_suffice(&instances) {
            return Err(overfull("its slices need the same media engines".into()));
        }
        let placements = place(&instances, 0)
            .ok_or_else(|| overfull("no legal placement keeps its slices apart".into()))?;
        Ok(instances.into_iter().zip(placements).collect())
    }

    /// A device's name as mig-manager writes it, which is with no `c` part if it fills its instance.
    pub fn device_name(&self, written: &str) -> Result<String, Misfit> {
        let (Profile { name, compute_slices, .. }, size) = self.device(written)?;
        Ok(if size == *compute_slices { name.clone() } else { format!("{size}c.{name}") })
    }

    /// The GPU instance and the compute slices of a device that mig-manager can make.
    fn device(&self, name: &str) -> Result<(&Profile, u32), Misfit> {
        let split = split_of(name);
        let profile = self.find_profile(split.map_or(name, |(_, profile)| profile))?;
        let size = split.map_or(profile.compute_slices, |(size, _)| size);
        let sizes: Vec<u32> = profile.compute_instance_sizes().collect();
        if !sizes.contains(&size) {
            return Err(Misfit::Split { profile: profile.name.clone(), size, sizes });
        }
        Ok((profile, size))
    }
}

/// Packs compute instances into as few GPU instances as hold them, as mig-manager does. Those with
/// the most memory come first.
fn gpu_instances(mut devices: Vec<((&Profile, u32), u32)>) -> Vec<&Profile> {
    devices.sort_by_key(|&((profile, size), _)| Reverse((profile.memory_slices(), size)));
    let mut instances: Vec<(&Profile, u32)> = Vec::new();
    for ((profile, size), count) in devices {
        for _ in 0..count {
            match instances.iter_mut().find(|(of, left)| of.name == profile.name && *left >= size) {
                Some((_, left)) => *left -= size,
                None => instances.push((profile, profile.compute_slices - size)),
            }
        }
    }
    instances.into_iter().map(|(profile, _)| profile).collect()
}

/// One `+me` instance at most, and beside `+me.all` only instances that do without (`-me`).
fn media_engines_suffice(instances: &[&Profile]) -> bool {
    let count = |test: fn(&Profile) -> bool| instances.iter().filter(|p| test(p)).count();
    count(Profile::takes_media_engines) <= 1
        && (count(|p| p.name.ends_with("+me.all")) == 0 || count(|p| !p.name.ends_with("-me")) == 1)
}

fn place(instances: &[&Profile], taken: Footprint) -> Option<Vec<Footprint>> {
    let Some((first, rest)) = instances.split_first() else { return Some(Vec::new()) };
    first.placements.iter().filter(|&&at| at & taken == 0).find_map(|&at| {
        let mut placements = place(rest, taken | at)?;
        placements.insert(0, at);
        Some(placements)
    })
}
