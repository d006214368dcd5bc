//! Questions that are answered by the same search that books waiters, so that the two agree.

pub mod explain;
pub mod extension;
pub mod offers;
