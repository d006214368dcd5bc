//! Which Auto Scaling groups belong to which physical type.

use gpuslice_platform::inventory::TYPE_LABEL;
use gpuslice_platform::ports::Group;

/// A group is named `<prefix>-<type>`, or `<prefix>-<type>-cr<key>` for a capacity reservation.
/// One with our prefix that has a `GpuType` tag goes by the tag.
pub fn is_of_type(group: &Group, prefix: &str, machine: &str) -> bool {
    let Some(rest) = group.name.strip_prefix(prefix).and_then(|rest| rest.strip_prefix('-')) else {
        return false;
    };
    match group.tags.get(TYPE_LABEL) {
        Some(tagged) => tagged == machine,
        None => rest
            .strip_prefix(machine)
            .is_some_and(|suffix| suffix.is_empty() || suffix.starts_with("-cr")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(name: &str) -> Group {
        Group { name: name.into(), ..Group::default() }
    }

    #[test]
    fn a_group_matches_its_own_type_only() {
        assert!(is_of_type(&named("nodes-h100"), "nodes", "h100"));
        assert!(is_of_type(&named("nodes-h100-cr3"), "nodes", "h100"));
        assert!(is_of_type(&named("nodes-t4-small"), "nodes", "t4-small"));
        assert!(!is_of_type(&named("nodes-t4-small"), "nodes", "t4"));
        assert!(!is_of_type(&named("nodes-t4-small-cr0"), "nodes", "t4"));
        assert!(!is_of_type(&named("other-h100"), "nodes", "h100"));
    }
}
