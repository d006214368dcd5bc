//! How the cards of a node are sliced.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// One entry for each card, by index.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeLayout(pub Vec<CardLayout>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CardLayout {
    /// MIG is off.
    Whole,
    /// How many of each profile, named as mig-manager names them; never zero.
    Sliced(BTreeMap<String, u32>),
}
