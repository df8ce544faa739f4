//! Storing a starting relay's configuration, unless a later one is in force.

mod merge;
mod precedence;
mod registration;
mod schedules;

use std::collections::BTreeMap;

use sendoff_core::{Limit, Queue, Retention, Schedule};
use serde_json::{Value, json};
use tokio_postgres::{error::SqlState, types::Json};

use self::precedence::Outranked;
pub use self::registration::Registration;
use crate::{
    Database, Error,
    configure::{Configured, audit_entry, record},
    operations::{Actor, Change},
};

/// What a relay's file or builder says that the database should have.
#[derive(Clone, Debug, Default)]
pub struct Declaration {
    /// Its queues.
    pub queues: Vec<Queue>,
    /// Its shared limits.
    pub limits: Vec<Limit>,
    /// Its retention policy, if it has one.
    pub retention: Option<Retention>,
    /// Its schedules.
    pub schedules: Vec<Schedule>,
}

/// A part of a [`Declaration`] that another declaration can have too.
enum Subject<'a> {
    Queue(&'a str),
    Limit(&'a str),
    Schedule(&'a str),
    Retention,
}

impl Subject<'_> {
    fn name(&self) -> String {
        match self {
            Self::Queue(name) => format!("queue {name}"),
            Self::Limit(name) => format!("limit {name}"),
            Self::Schedule(name) => format!("schedule {name}"),
            Self::Retention => "retention".into(),
        }
    }
}

impl Declaration {
    /// A hash of what it declares, whatever the order.
    fn fingerprint(&self) -> i64 {
        let queue = |queue: &Queue| {
            let mut queue = queue.clone();
            queue.topics.sort_unstable();
            (queue.name.clone(), record(&queue))
        };
        let queues: BTreeMap<_, _> = self.queues.iter().map(queue).collect();
        let limits: BTreeMap<_, _> = self.limits.iter().map(|it| (&it.name, it)).collect();
        let schedules: BTreeMap<_, _> = self.schedules.iter().map(|it| (&it.name, it)).collect();
        let mut text = json!([queues, limits, self.retention]).to_string();
        text.extend(schedules.values().map(|schedule| json!(schedule).to_string()));
        xxhash_rust::xxh3::xxh3_64(text.as_bytes()).cast_signed()
    }

    /// What `sendoff.put_queues` is told of a file that is being applied.
    pub(crate) fn applied(&self, deletions: &[Value]) -> Value {
        json!({ "fingerprint": self.fingerprint(), "subjects": self.subjects(), "deletions": deletions })
    }

    fn subjects(&self) -> Vec<String> {
        let queues = self.queues.iter().map(|queue| Subject::Queue(&queue.name));
        let limits = self.limits.iter().map(|limit| Subject::Limit(&limit.name));
        let retention = self.retention.iter().map(|_| Subject::Retention);
        let schedules = self.schedules.iter().map(|schedule| Subject::Schedule(&schedule.name));
        let all = queues.chain(limits).chain(retention).chain(schedules);
        all.map(|subject| subject.name()).collect()
    }
}

impl Database {
    /// As [`store_declaration`](Self::store_declaration), for queues and limits alone.
    pub async fn declare(&self, queues: &[Queue], limits: &[Limit]) -> Result<(), Error> {
        let (queues, limits) = (queues.to_vec(), limits.to_vec());
        self.store_declaration(&Declaration { queues, limits, ..<_>::default() }).await
    }

    /// Creates a declaration's queues, limits and schedules, adds the queues' topics, and updates
    /// their settings and the retention. What it changes in an existing queue or limit is logged and audited.
    ///
    /// It leaves alone what a later declaration has, if that one was applied or a relay is running
    /// with it. It keeps a stored `hold`, and removes a topic only to move it to or from such a queue.
    #[doc(hidden)]
    pub async fn store_declaration(&self, declaration: &Declaration) -> Result<(), Error> {
        self.check_schedules(&declaration.schedules).await?;
        self.declare_except(declaration, &Outranked::default(), true).await
    }

    /// Stores the parts of a declaration that are not outranked, now or `lately`. Unless this is
    /// the `first` time, it does not create a deleted queue again or repeat its warnings.
    async fn declare_except(
        &self,
        it: &Declaration,
        lately: &Outranked,
        first: bool,
    ) -> Result<(), Error> {
        let actor = Actor::declaring();
        let params = params![it.fingerprint() => INT8, it.subjects() => TEXT_ARRAY];
        self.pool.query("select sendoff.record_declaration($1, $2, false)", params).await?;
        let outranked = loop {
            let stored = self.configured().await?;
            let outranked = self.precedence(it).await?.outranked.and(lately);
            let free = |subject: Subject<'_>| !outranked.covers(&subject);
            let changeable = |name: &str| {
                free(Subject::Queue(name)) && (first || stored.queues.contains_key(name))
            };
            let (queues, warnings) = merge::merge(&stored, &it.queues, changeable);
            let limits = it.limits.iter().filter(|limit| free(Subject::Limit(&limit.name)));
            let limits: Vec<_> = limits.cloned().collect();

            let mut changes = stored.changes(&queues, &limits);
            changes.retain(Change::is_update);
            let entries: Vec<_> = changes
                .chunk_by(|a, b| a.queue() == b.queue())
                .map(|changes| audit_entry(&actor, "declare", changes[0].queue(), changes))
                .collect();
            if !self.put(&stored, queues, <_>::default(), &limits, &entries, None).await? {
                continue;
            }
            for change in changes {
                tracing::info!(change = change.to_string(), "changed for every relay");
            }
            if first {
                warnings.iter().for_each(|(queue, warning)| tracing::warn!(queue, "{warning}"));
                outranked.warn_about(stored.changes(&it.queues, &it.limits));
            }
            break outranked;
        };
        self.declare_schedules(it, lately, first).await?;
        match &it.retention {
            Some(policy) if outranked.covers(&Subject::Retention) => {
                outranked.warn_about(self.plan_retention(policy).await?.filter(|_| first));
            }
            Some(policy) => _ = self.declare_retention(policy).await?,
            None => {}
        }
        Ok(())
    }

    /// Why [`declare`](Self::declare) would refuse these, if it would.
    pub(crate) async fn why_refused(
        &self,
        stored: &Configured,
        queues: &[Queue],
        limits: &[Limit],
    ) -> Result<Option<String>, Error> {
        let (queues, _) = merge::merge(stored, queues, |_| true);
        if let Err(invalid) = stored.admit(&queues, limits) {
            return Ok(Some(invalid.to_string()));
        }
        let policies: BTreeMap<_, _> = queues.iter().map(|q| (&q.name, &q.policy)).collect();
        let sql = "select count(sendoff.check_ordering(key, value ->> 'ordering')),
            count(sendoff.check_tenant_lanes(key, (value ->> 'lanes')::integer)) from jsonb_each($1)";
        match self.pool.query(sql, params![Json(policies) => JSONB]).await {
            Err(error) if error.has_code(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE) => {
                Ok(Some(error.to_string()))
            }
            answer => answer.map(|_| None),
        }
    }
}
