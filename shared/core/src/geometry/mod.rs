//! Which MIG profiles each GPU model has, and where they can sit.

/// A set of a card's memory slices: bit `n` is slice `n`.
pub type Footprint = u16;

#[derive(Debug, PartialEq, Eq)]
pub struct GpuModel {
    /// The catalog's `gpu_model`, such as `h100-80gb`.
    pub name: String,
    pub compute_slices: u32,
    pub memory_slices: u32,
    /// Turning MIG on or off needs a GPU reset, which in a VM can mean a reboot.
    pub mode_change_resets: bool,
    pub profiles: Vec<Profile>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Profile {
    /// Such as `1g.10gb` or `1g.10gb+me`.
    pub name: String,
    pub compute_slices: u32,
    pub max_instances: u32,
    /// Every legal placement, by rising start.
    pub placements: Vec<Footprint>,
}

impl GpuModel {
    pub fn named(_name: &str) -> Option<&'static Self> {
        todo!()
    }

    pub fn profile(&self, name: &str) -> Option<&Profile> {
        self.profiles.iter().find(|profile| profile.name == name)
    }
}
