//! `gpuslice doctor`: checks a user's set-up or a deployment, and gives each fault's remedy.
//!
//! It changes nothing, and one check that fails stops no other.

mod aws;
mod cluster;
mod gateway;
mod user;

use std::fmt::Display;

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::connect::connect;
use crate::output::{Color, Output, cell, lines, table};

#[derive(clap::Args)]
pub struct Args {
    /// Check this machine's set-up [default, unless a deployment's variables are loaded]
    #[arg(long, conflicts_with = "operator")]
    user: bool,
    /// Check the deployment
    #[arg(long)]
    operator: bool,
}

#[derive(Serialize)]
struct Finding {
    check: String,
    level: Level,
    detail: String,
    remedy: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Level {
    Ok,
    /// The service works, or the check could not be made.
    Warning,
    Problem,
}

/// The name of a check, which each of these turns into its finding.
#[derive(Clone, Copy)]
struct Check<'a>(&'a str);

impl Check<'_> {
    fn ok(self, detail: impl Display) -> Finding {
        Finding { check: self.0.into(), level: Level::Ok, detail: detail.to_string(), remedy: None }
    }

    fn warning(self, detail: impl Display, remedy: impl Display) -> Finding {
        Finding { level: Level::Warning, remedy: Some(remedy.to_string()), ..self.ok(detail) }
    }

    fn problem(self, detail: impl Display, remedy: impl Display) -> Finding {
        Finding { level: Level::Problem, ..self.warning(detail, remedy) }
    }

    fn unknown(self, fault: impl Display) -> Finding {
        self.warning(format!("not checked: {fault}"), "Run doctor as one of operator_roles.")
    }
}

pub async fn run(args: Args, output: Output) -> Result<()> {
    let sign_in = Check("settings and sign-in");
    let findings = match connect().await {
        Ok(deployment) => {
            let (caller, prefix) = (&deployment.caller, &deployment.settings.prefix);
            let signed_in = sign_in.ok(format!("{caller}, for {prefix}"));
            let rest = if args.operator || !args.user && deployment.settings.describe_a_deployment()
            {
                let (aws, cluster, gateway) = futures::join!(
                    aws::check(&deployment),
                    cluster::check(&deployment),
                    gateway::check(&deployment)
                );
                aws.into_iter().chain(cluster).chain(gateway).collect()
            } else {
                user::check(&deployment).await
            };
            [signed_in].into_iter().chain(rest).collect()
        }
        Err(error) => {
            vec![
                sign_in.problem(format!("{error:#}"), "Mend this first: nothing else was checked."),
            ]
        }
    };
    output.show(&findings, |findings| describe(findings))?;
    let problems = findings.iter().filter(|finding| finding.level == Level::Problem).count();
    ensure!(problems == 0, "{problems} of {} checks failed", findings.len());
    Ok(())
}

fn describe(findings: &[Finding]) -> String {
    let mut list = table(&["", "CHECK", "FINDING"]);
    for Finding { check, level, detail, remedy } in findings {
        let level = match level {
            Level::Ok => cell("ok").fg(Color::Green),
            Level::Warning => cell("warning").fg(Color::Yellow),
            Level::Problem => cell("PROBLEM").fg(Color::Red),
        };
        let remedy = remedy.iter().map(|remedy| format!("Remedy: {remedy}"));
        list.add_row([level, cell(check), lines([detail.clone()].into_iter().chain(remedy))]);
    }
    list.trim_fmt()
}
