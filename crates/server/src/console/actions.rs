//! The actions that the console offers on messages.

use sendoff::{Resolution, State, operate::Verb};

/// An action's button, and the text of its confirmation dialog.
pub(super) struct Action {
    /// The value of the form's `action` field.
    pub(super) name: &'static str,
    pub(super) label: &'static str,
    /// For a resolve, the outcome here is a placeholder: the operator chooses one in the dialog.
    pub(super) verb: Verb,
    pub(super) effect: &'static str,
    pub(super) irreversible: bool,
}

/// Buttons appear in this order, so that the likeliest remedy for each state comes first.
pub(super) static ACTIONS: [Action; 7] = [
    Action {
        name: "replay",
        label: "Replay",
        verb: Verb::Replay,
        effect: "Each is sent again under its own id, with its attempts reset. \
                 A dead message resumes its place in its key. One that is past its expiry is skipped.",
        irreversible: false,
    },
    Action {
        name: "resolve",
        label: "Resolve",
        verb: Verb::Resolve(Resolution::Delivered),
        effect: "The receiver may or may not have acted. Find out from its records, \
                 and then say what happened. A worker that still has the message loses its claim.",
        irreversible: false,
    },
    Action {
        name: "run",
        label: "Run now",
        verb: Verb::Run,
        effect: "Each becomes due at once. It still waits for those ahead of it in its key, and for the queue's limits.",
        irreversible: false,
    },
    Action {
        name: "replay_as_new",
        label: "Replay as new",
        verb: Verb::ReplayAsNew { all_queues: false },
        effect: "Each is copied under a new id, so a receiver that dedupes will apply it again. \
                 The copy joins the back of its key, and a dead original is discarded.",
        irreversible: true,
    },
    Action {
        name: "cancel",
        label: "Cancel",
        verb: Verb::Cancel,
        effect: "Each is withdrawn from this queue and will never be sent. Its key goes on.",
        irreversible: true,
    },
    Action {
        name: "discard",
        label: "Discard",
        verb: Verb::Discard,
        effect: "Each is dropped from its queue, or from the unrouted ones, and cannot be replayed. Its key goes on without it.",
        irreversible: true,
    },
    Action {
        name: "erase",
        label: "Erase",
        verb: Verb::Erase,
        effect: "The payload, the metadata and each attempt's reason are removed for good, \
                 for every queue, and from each copy and original of the message. \
                 An undelivered message will never be sent.",
        irreversible: true,
    },
];

/// The actions that apply to at least one of these states.
pub(super) fn actions(states: &[State]) -> Vec<&'static Action> {
    let takes = |action: &&Action| states.iter().any(|&state| action.verb.takes(state));
    ACTIONS.iter().filter(takes).collect()
}
