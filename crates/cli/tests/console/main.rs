//! The console, in real Chromium and on the real binary.

mod browser;
mod deployed;
mod filtering;
mod fixing;
mod guards;
mod limits;
mod lineage;
mod looking;
mod nginx;
mod portal;
mod replies;
mod schedules;
mod sessions;
mod stale;
#[path = "../support/mod.rs"]
mod support;
mod tenant_controls;
mod ticks;

use browser::{Browser, ENTER};
use support::{App, Gate, Receiver, Reply, api::Api};

/// A relay that listens, and a receiver that treats a message as its body's first word says,
/// until it is mended.
struct Site {
    api: Api,
    app: App,
    receiver: Receiver,
    mended: Gate,
}

impl Site {
    /// With a queue for each name and further settings, which takes the topics that begin with its name.
    fn new(queues: &[(&str, &str)]) -> Self {
        let mended = Gate::default();
        let is_mended = mended.clone();
        let receiver = Receiver::new(move |arrival| match arrival.body.split_once(' ') {
            _ if is_mended.is_open() => Reply::ok(),
            Some(("dead", why)) => Reply::status(422).body(why),
            Some(("down", why)) => Reply::status(503).body(why),
            Some(("unknown", _)) => Reply::status(500),
            _ => Reply::ok(),
        });
        let policy = "http.dead_on = [422]\non_unknown = 'hold'\nretry = { min_backoff = '1h', max_backoff = '1h' }";
        let tables = queues.iter().map(|(name, more)| {
            receiver.queue(name, &format!("{policy}\n{more}")).replacen("']", "*']", 1)
        });
        let app = App::with(&tables.collect::<String>());
        Self { api: app.listen(), app, receiver, mended }
    }

    fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.api.address)
    }

    /// A browser on the overview, having followed a link like the one that `sendoff dev` prints.
    fn browser(&self, token: &str) -> Browser {
        Browser::signed_in(&self.url(""), token)
    }

    /// Enqueues messages with the ids `m1`, `m2` and so on, and waits until the queue has them dead.
    fn fill_with_dead(&self, queue: &str, count: usize) {
        self.app.sql(&format!(
            "select sendoff.enqueue('{queue}', 'dead no such ticket ' || n, content_type => 'text/plain',
                id => 'm' || n, ordering_key => 'customer-' || n) from generate_series(1, {count}) n"
        ));
        self.app.await_states(queue, &format!("dead {count}"));
    }

    /// Each action in the audit log, with who did it, why, and to how many messages.
    fn audit(&self) -> String {
        self.app.sql("select action, actor, reason, changed from sendoff.audit_log order by id")
    }
}

impl Browser {
    fn signed_in(origin: &str, token: &str) -> Self {
        let browser = Self::start();
        browser.open(&format!("{origin}/login#token={token}"));
        browser.sees("nav", "Audit log");
        browser
    }

    #[track_caller]
    fn tick(&self, id: &str) {
        self.click(&format!("[aria-label='Tick {id}']"), "");
    }

    /// Gives a reason in the open dialog, and sends it.
    #[track_caller]
    fn submit(&self, reason: &str) {
        self.type_in("#dialog [name=reason]", &format!("{reason}{ENTER}"));
    }

    /// Waits for a dialog's question, gives a reason, and sees the change through.
    #[track_caller]
    fn confirm(&self, question: &str, reason: &str) {
        self.sees("#dialog h1", question);
        self.submit(reason);
        self.sees("#dialog h1", "Done");
        self.click("#dialog a", "Close");
    }
}
