//! The declared layouts, one ledger item for each node or group.

use std::collections::BTreeMap;

use gpuslice_core::layout::declared::{Declaration, Target};
use gpuslice_platform::objects::Node;
use gpuslice_platform::ports::{Key, MAX_WRITES, Result, Table, Write};
use gpuslice_platform::store::{decode_readable, encode, key};

use crate::Service;

const SCOPE: &str = "layouts";
/// Ours, and that of EKS's managed node groups.
const GROUP_LABELS: [&str; 2] = ["gpuslice/group", "eks.amazonaws.com/nodegroup"];

pub struct Declarations<'a> {
    pub by_target: BTreeMap<Target, Declaration>,
    group_prefix: &'a str,
}

impl<'a> Declarations<'a> {
    pub async fn load(service: &'a Service) -> Result<Self> {
        let items = service.clients.tables.query(Table::Ledger, SCOPE, "").await?;
        let mut declarations =
            Self { by_target: BTreeMap::new(), group_prefix: &service.settings.group_prefix };
        declarations.add(decode_readable(&items));
        Ok(declarations)
    }

    pub fn add(&mut self, declarations: impl IntoIterator<Item = Declaration>) {
        self.by_target.extend(declarations.into_iter().map(|new| (new.target.clone(), new)));
    }

    /// The targets that mean this node. Its own name comes first, and outranks its group.
    pub fn targets_of(&self, node: &Node) -> impl Iterator<Item = Target> {
        let groups = GROUP_LABELS.iter().filter_map(|label| node.metadata.labels.get(*label));
        let groups = groups.map(|group| Target::group(group, self.group_prefix));
        [Target::node(&node.metadata.name)].into_iter().chain(groups)
    }

    pub fn of(&self, node: &Node) -> Option<&Declaration> {
        self.targets_of(node).find_map(|target| self.by_target.get(&target))
    }
}

/// Replaces what was declared for the same targets. After a fault, some may have been stored.
pub async fn store(service: &Service, declarations: &[Declaration]) -> Result<()> {
    let put = |declaration: &Declaration| -> Write {
        key_of(&declaration.target).put(encode(declaration))
    };
    for part in declarations.chunks(MAX_WRITES) {
        service.clients.tables.write(part.iter().map(put).collect()).await?;
    }
    Ok(())
}

pub async fn forget(service: &Service, target: &Target) -> Result<()> {
    service.clients.tables.write(vec![key_of(target).delete()]).await
}

fn key_of(target: &Target) -> Key {
    key(SCOPE, target.to_string())
}
