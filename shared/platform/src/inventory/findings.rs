//! What is wrong with a node's devices.

#[derive(Debug, Default)]
pub(super) struct Findings {
    /// Why none of them can be trusted.
    pub doubt: Option<String>,
    /// Why some of them are left out.
    pub notes: Vec<String>,
}
