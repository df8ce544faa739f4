//! What `sendoff dev` prints once it is ready: where the database is, and what to try.

use std::{env, net::SocketAddr};

use sendoff::Schema;
use sendoff_devdb::Server;
use serde::Serialize;

use super::built_in::DEMO;

#[derive(Serialize)]
pub(super) struct Welcome {
    url: String,
    /// The shell command that opens psql on the database.
    psql: String,
    schema: String,
    queues: Vec<String>,
    /// A link that signs in to the console. Its token is in the fragment, which browsers never send.
    pub(super) console: String,
    api: String,
    /// The host and port of the Cloud Tasks API, if the file switches it on.
    cloud_tasks: Option<SocketAddr>,
    token: String,
}

impl Welcome {
    pub(super) fn new(
        server: &Server,
        schema: &Schema,
        queues: Vec<String>,
        address: SocketAddr,
        token: String,
        has_tasks: bool,
    ) -> Self {
        let (url, psql) = (server.url(), server.bin_dir().join("psql"));
        Self {
            psql: format!("{} {url}", quoted(&psql.to_string_lossy())),
            url,
            schema: schema.to_string(),
            queues,
            console: format!("http://{address}/login#token={token}"),
            api: format!("http://{address}/api/v1"),
            cloud_tasks: has_tasks.then_some(address),
            token,
        }
    }

    pub(super) fn text(&self, prints: bool, demo: bool) -> String {
        let Self { url, psql, schema, queues, console, cloud_tasks, token, .. } = self;
        // Under `cargo run` there is no `sendoff` on the PATH.
        let sendoff = quoted(&env::args_os().next().unwrap_or_default().to_string_lossy());
        let (variable, identifier) = if *schema == Schema::default().to_string() {
            (String::new(), schema.clone())
        } else {
            (format!(" SENDOFF_SCHEMA={schema}"), format!("\"{schema}\""))
        };
        let relaying = if prints && demo {
            "Until you save a sendoff.toml, only the shop's topics have a queue.".into()
        } else if prints {
            "Until you save a sendoff.toml, messages are only printed here.".into()
        } else {
            let names = queues.iter().map(String::as_str).chain(cloud_tasks.map(|_| "Cloud Tasks"));
            format!("Relaying: {}.", names.collect::<Vec<_>>().join(", "))
        };
        let tasks = cloud_tasks.map_or_else(String::new, |address| {
            format!("The Cloud Tasks API: {address}, with the token {token}\n")
        });
        let topic = if demo { "demo.hello" } else { "orders.created" };
        let mut text = format!(
            r#"
Sendoff is ready. {relaying} Ctrl-C stops it.

The console: {console}
{tasks}
In another terminal:

  export DATABASE_URL={url}{variable}
  {sendoff} status
  {psql}

And in psql:

  select {identifier}.enqueue('{topic}', '{{"id": 42}}', ordering_key => 'customer-7');
"#
        );
        if demo {
            text += &format!(
                "
Below, a shop writes orders and their messages in one transaction. Its tenants share one queue, and
umbrella's 300 newsletters hold up none of the others. A schedule enqueues a report every 5 s.

Two messages are stuck, and the console shows why. Replay the dead invoice, and the two messages behind
it follow in order. Then say what became of the refund. You can look from here too:

  {sendoff} messages list --state dead,unknown,blocked
  {sendoff} tenants --queue {DEMO}
  {sendoff} schedules list
"
            );
        }
        text
    }
}

/// Quotes a word for the shell, if it needs that.
fn quoted(word: &str) -> String {
    if word.chars().all(|c| c.is_ascii_alphanumeric() || "/._-@".contains(c)) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}
