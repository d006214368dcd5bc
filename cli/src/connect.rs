//! Signs in to the deployment that the environment names.

use std::ops::Deref;

use anyhow::{Context, Result, bail};
use gpuslice_control::Service;
use gpuslice_core::catalog::{Machine, Sku, nearest};
use gpuslice_core::ledger::Ledger;
use gpuslice_platform::aws::Aws;
use gpuslice_platform::ports::Outside;
use gpuslice_platform::settings::Settings;
use gpuslice_platform::wire::excerpt;

use crate::output::remark;
use crate::stock_client;

pub struct Deployment {
    service: Service,
    pub aws: Aws,
    /// The IAM user or role session, which is the name that the stock client would send.
    pub caller: String,
}

/// The cluster is not contacted until it is used.
pub async fn connect() -> Result<Deployment> {
    let settings = Settings::from_env()?;
    let catalog = settings.load_catalog()?;
    let region = match stock_client::exported_region() {
        None if !settings.describe_a_deployment() => stock_client::setting("region")?,
        exported => exported,
    };
    let aws = sign_in(&settings, region).await;
    aws.config.region().context(
        "no AWS region is set. Run `gpuslice setup` or set AWS_REGION. As an operator, load the \
         deployment's settings with: eval \"$(make -s deploy-env VARS=FILE)\"",
    )?;
    let identity = aws_sdk_sts::Client::new(&aws.config).get_caller_identity().send().await;
    let identity = identity.map_err(|error| {
        let cause = anyhow::Error::from(error);
        let cause = cause.root_cause().to_string();
        anyhow::anyhow!(
            "cannot sign in to AWS ({}). Set AWS_PROFILE or keys, or run `aws sso login`, until \
             `aws sts get-caller-identity` works",
            excerpt(cause.lines().next().unwrap_or_default(), 300)
        )
    })?;
    let caller = identity.arn().and_then(|arn| arn.rsplit(['/', ':']).next()).unwrap_or_default();
    let outside = Outside::on(aws.clone(), &settings);
    Ok(Deployment {
        service: Service::new(catalog, settings, outside)?,
        aws,
        caller: caller.into(),
    })
}

/// A user is signed in under the stock client's profile, if they have it and have chosen no other.
/// With no `region`, the profile's applies.
pub async fn sign_in(settings: &Settings, region: Option<String>) -> Aws {
    let mut loader = aws_config::from_env();
    if let Some(region) = region {
        loader = loader.region(aws_config::Region::new(region));
    }
    if !settings.describe_a_deployment() && std::env::var_os("AWS_PROFILE").is_none() {
        let (files, variables, paths) = Default::default();
        let profiles = aws_config::profile::load(&files, &variables, &paths, None).await;
        if profiles.is_ok_and(|profiles| profiles.get_profile(stock_client::PROFILE).is_some()) {
            loader = loader.profile_name(stock_client::PROFILE);
        }
    }
    Aws::load_with(loader).await
}

impl Deployment {
    /// The SKU that someone typed.
    pub fn sku(&self, typed: &str) -> Result<&Sku> {
        self.catalog.sku(&typed.to_ascii_lowercase()).with_context(|| {
            let nearest = nearest(typed, self.catalog.skus().iter().map(|sku| &*sku.name));
            format!("the catalog has no SKU '{typed}'; the nearest is {nearest}")
        })
    }

    /// A copy of each pool's ledger, or of this SKU's alone. What cannot be read is named on
    /// standard error, and fails the command only if nothing else is left.
    pub async fn ledgers(&self, sku: Option<&str>) -> Result<Vec<(&Machine, Ledger)>> {
        let machines: Vec<_> = match sku {
            Some(sku) => vec![&*self.sku(sku)?.machine],
            None => self.catalog.machines().collect(),
        };
        let (ledgers, faults) = self.read_ledgers(machines).await;
        if let Some(fault) = faults.first().filter(|_| ledgers.is_empty()) {
            bail!("{fault}");
        }
        faults.iter().for_each(|fault| remark(format!("Left out: {fault}")));
        Ok(ledgers)
    }

    /// Each ledger has the requests and cancels that its next pass will take in. Also returns why
    /// each pool or item that is left out could not be read.
    pub async fn read_ledgers<'a>(
        &self,
        machines: Vec<&'a Machine>,
    ) -> (Vec<(&'a Machine, Ledger)>, Vec<String>) {
        let reads = machines.iter().map(|machine| self.store.load_with_inbox(&machine.name));
        let (mut ledgers, mut faults) = (Vec::new(), Vec::new());
        for (machine, read) in machines.iter().zip(futures::future::join_all(reads).await) {
            let Ok((snapshot, inbox)) = read.inspect_err(|fault| faults.push(fault.to_string()))
            else {
                continue;
            };
            let mut ledger = snapshot.ledger.clone();
            faults.extend(ledger.set_aside.reasons().cloned());
            faults.extend(inbox.set_aside.iter().map(|(_, fault)| fault.to_string()));
            for (_, newcomer) in inbox.newcomers {
                ledger.admit(newcomer, &self.catalog, self.now());
            }
            for (_, edit) in inbox.edits {
                // An extension that needs a plan to be judged is not shown until it has been.
                let _ = ledger.edit(&edit, None, self.now());
            }
            ledgers.push((*machine, ledger));
        }
        (ledgers, faults)
    }
}

impl Deref for Deployment {
    type Target = Service;

    fn deref(&self) -> &Service {
        &self.service
    }
}
