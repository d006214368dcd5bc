//! `gpuslice disk rename`. The stock client's own rename retags snapshots, which we do not go by.

use anyhow::Result;
use gpuslice_control::disks;
use serde_json::json;

use crate::connect::Deployment;
use crate::output::{Output, plain};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Give a disk that is not in use another name; its snapshots go with it
    Rename {
        old: String,
        new: String,
        /// Its owner [default: your IAM name]
        #[arg(long)]
        user: Option<String>,
    },
}

pub async fn run(command: Command, deployment: &Deployment, output: Output) -> Result<()> {
    let Command::Rename { old, new, user } = &command;
    let user = user.as_ref().unwrap_or(&deployment.caller);
    disks::rename(deployment, user, old, new).await?;
    let renamed = json!({ "user": user, "old": old, "new": new });
    Ok(output.show(&renamed, |_| plain(&format!("{user}'s disk '{old}' is now '{new}'.")))?)
}
