//! The SKU table: what can be reserved, and the hardware behind it.

mod file;
mod sku;

pub use sku::*;

#[derive(Clone, Debug)]
pub struct Catalog {
    skus: Vec<Sku>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct CatalogError(String);

impl Catalog {
    pub fn builtin() -> Self {
        Self::parse(include_str!("../../catalog.yaml")).expect("the built-in catalog is valid")
    }

    pub fn parse(yaml: &str) -> Result<Self, CatalogError> {
        file::read(yaml).map(|skus| Self { skus }).map_err(CatalogError)
    }

    pub fn skus(&self) -> &[Sku] {
        &self.skus
    }

    pub fn sku(&self, name: &str) -> Option<&Sku> {
        self.skus.iter().find(|sku| sku.name == name)
    }

    pub fn machines(&self) -> impl Iterator<Item = &Machine> {
        self.skus.iter().filter(|sku| !sku.is_virtual()).map(|sku| &*sku.machine)
    }

    pub fn skus_of<'a>(&'a self, pool: &'a str) -> impl Iterator<Item = &'a Sku> {
        self.skus.iter().filter(move |sku| sku.machine.name == pool)
    }

    pub fn machine(&self, pool: &str) -> Option<&Machine> {
        self.machines().find(|machine| machine.name == pool)
    }

    /// The resource by which a pool's device-plugin nodes offer GPUs or slices of this kind.
    pub fn resource(&self, pool: &str, kind: &DeviceKind, strategy: Strategy) -> String {
        let sku = self.skus_of(pool).find(|sku| sku.kind == *kind);
        sku.and_then(|sku| sku.resource_override.clone()).unwrap_or_else(|| kind.resource(strategy))
    }
}
