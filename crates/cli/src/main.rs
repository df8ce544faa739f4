//! The `sendoff` command.

mod arguments;
mod commands;
mod globals;
mod listen;
mod logs;
mod operate;
mod output;
mod reload;
mod signals;
mod traces;
mod watcher;

use std::process::ExitCode;

use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A transactional outbox and job queue on PostgreSQL.
#[derive(Parser)]
#[command(name = "sendoff", version)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
    #[command(flatten)]
    globals: globals::Globals,
    #[command(flatten)]
    logs: logs::Logs,
}

#[tokio::main]
async fn main() -> miette::Result<ExitCode> {
    let Cli { command, globals, logs } = Cli::parse();
    // Do not wrap errors, so that they can be searched for and their commands pasted.
    miette::set_hook(Box::new(|_| {
        Box::new(miette::MietteHandlerOpts::new().wrap_lines(false).build())
    }))?;
    logs.start();
    sendoff::OpenFiles::raise();
    let ended = command.run(&globals).await;
    traces::flush();
    match ended {
        Err(error) if logs::is_json() => {
            let help = error.help().map(|help| help.to_string());
            tracing::error!(target: logs::ALWAYS, help, "{error:#}");
            Ok(ExitCode::FAILURE)
        }
        ended => ended.map(|()| ExitCode::SUCCESS),
    }
}
