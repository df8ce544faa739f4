//! `sendoff messages`

mod list;
mod show;

use miette::Result;
use sendoff::{
    Resolution,
    postgres::operations::{Selector, Verb},
};

use crate::{arguments::Selectors, globals::Globals, operate::Operate};

#[derive(clap::Subcommand)]
pub(crate) enum Messages {
    /// List messages in order: the undelivered ones, unless --state says otherwise.
    List(list::List),
    /// Show one message, with its state and every attempt in each queue.
    Show(show::Show),
    /// Send messages again: dead ones, or delivered ones by id or with --state delivered.
    Replay {
        /// Enqueue copies under new ids, and discard the dead originals.
        #[arg(long)]
        as_new: bool,
        /// Let the copies go to other queues that take their topic.
        #[arg(long, requires = "as_new")]
        all_queues: bool,
        #[command(flatten)]
        selection: Selection,
    },
    /// Drop undelivered messages, so that their keys go on.
    Discard(Selection),
    /// Withdraw messages that are waiting.
    Cancel(Selection),
    /// Make scheduled and retrying messages due now.
    Run(Selection),
    /// Remove the payload and metadata of messages for good, for every queue.
    Erase(Selection),
    /// Settle unknown outcomes, or end a worker's overdue claim.
    Resolve {
        /// What became of them.
        #[arg(long = "as", value_name = "OUTCOME")]
        outcome: Outcome,
        #[command(flatten)]
        selection: Selection,
    },
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true).multiple(true)
    .args(["ids", "state", "key", "tenant", "topic", "error", "cause", "since", "until"]))]
pub(crate) struct Selection {
    /// The queue. Only erasing by id needs none.
    #[arg(long)]
    queue: Option<String>,
    /// The messages, unless selectors choose them.
    #[arg(value_name = "ID", conflicts_with = "selectors")]
    ids: Vec<String>,
    #[command(flatten)]
    selectors: Selectors,
    #[command(flatten)]
    operate: Operate,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Outcome {
    /// The receiver has them.
    Delivered,
    /// They did not take effect: send them again.
    Retry,
    /// Give up on them.
    Dead,
}

impl Messages {
    pub(super) async fn run(self, globals: &Globals) -> Result<()> {
        let (verb, Selection { queue, ids, selectors, operate }) = match self {
            Self::List(list) => return list.run(globals).await,
            Self::Show(show) => return show.run(globals).await,
            Self::Replay { as_new: false, selection, .. } => (Verb::Replay, selection),
            Self::Replay { all_queues, selection, .. } => {
                (Verb::ReplayAsNew { all_queues }, selection)
            }
            Self::Discard(selection) => (Verb::Discard, selection),
            Self::Cancel(selection) => (Verb::Cancel, selection),
            Self::Run(selection) => (Verb::Run, selection),
            Self::Erase(selection) => (Verb::Erase, selection),
            Self::Resolve { outcome, selection } => {
                let resolution = match outcome {
                    Outcome::Delivered => Resolution::Delivered,
                    Outcome::Retry => Resolution::Retry,
                    Outcome::Dead => Resolution::Dead,
                };
                (Verb::Resolve(resolution), selection)
            }
        };
        let selector =
            if ids.is_empty() { Selector::Filter(selectors.into()) } else { Selector::Ids(ids) };
        let database = globals.database().await?;
        operate.run(&database, globals.format, queue.as_deref(), verb, selector).await
    }
}
