//! Layouts that go by a name. Those that start with `all-` mean what NVIDIA's defaults mean.

use super::{CardLayout, NodeLayout};
use crate::geometry::GpuModel;

/// The label value that NVIDIA's operator gives a new node, so every ConfigMap must define it.
pub const ALL_DISABLED: &str = "all-disabled";
const MOSTLY_WHOLE: &str = "six-whole-two-balanced";

impl CardLayout {
    /// Two 1g slices, a 2g and, where the card has one, a 3g.
    pub fn balanced(model: &GpuModel) -> Self {
        let counts = [(1, 2), (2, 1), (3, 1)].into_iter();
        Self::sliced(counts.filter_map(|(size, n)| Some((&model.plain_profile(size)?.name, n))))
    }
}

impl NodeLayout {
    pub fn preset(name: &str, model: &GpuModel, gpus: u32) -> Option<Self> {
        let Some(all) = name.strip_prefix("all-") else {
            let cards = [vec![CardLayout::Whole; 6], vec![CardLayout::balanced(model); 2]];
            return (name == MOSTLY_WHOLE && gpus == 8).then(|| Self(cards.concat()));
        };
        let card = match all {
            "disabled" => CardLayout::Whole,
            "enabled" => CardLayout::Sliced(Default::default()),
            "balanced" => CardLayout::balanced(model),
            _ => {
                // A label value cannot hold a plus sign.
                let label = |name: &str| name.replace('+', ".");
                let profile = model.profiles.iter().find(|p| label(&p.name) == label(all))?;
                CardLayout::sliced([(&profile.name, profile.max_instances)])
            }
        };
        Some(Self::uniform(card, gpus))
    }

    pub fn preset_names(model: &GpuModel) -> impl Iterator<Item = String> {
        let profiles = model.profiles.iter().map(|profile| profile.name.as_str());
        let all = ["disabled", "enabled", "balanced"].into_iter().chain(profiles);
        all.map(|name| format!("all-{name}")).chain([MOSTLY_WHOLE.to_owned()])
    }
}
