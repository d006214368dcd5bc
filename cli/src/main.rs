//! `gpuslice`, the operator's command.

mod catalog;
mod layout;
mod output;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::output::Output;

/// Operate a gpuslice deployment
#[derive(Parser)]
#[command(version)]
struct Cli {
    /// Print one JSON value in place of tables
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Work with the catalog of SKUs
    #[command(subcommand)]
    Catalog(catalog::Command),
    /// Declare how nodes are sliced
    #[command(subcommand)]
    Layout(layout::Command),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Cli { json, command } = Cli::parse();
    match run(command, Output { json }).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::remark(format!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

async fn run(command: Command, output: Output) -> anyhow::Result<()> {
    match command {
        Command::Catalog(command) => catalog::run(command, output),
        Command::Layout(command) => layout::run(command, output).await,
        Command::Completions { shell } => {
            // The generator panics on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "gpuslice", &mut script);
            Ok(output::print(&String::from_utf8(script)?)?)
        }
    }
}
