//! A relay's health and readiness checks.

use std::time::Duration;

use sendoff_core::MAX_DURATION;
use sendoff_postgres::{
    Database, Error, check_retention,
    operations::{Finding, Readiness},
};
use serde::Serialize;
use tokio::time::Instant;

use super::{Relay, registry, threads};

/// The findings of a health or readiness check.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Checks {
    /// The worst of their results.
    pub result: Readiness,
    /// Each finding, with the reason for its result.
    pub checks: Vec<Finding>,
}

impl Checks {
    /// Whether everything is as it should be.
    pub fn is_ready(&self) -> bool {
        self.result == Readiness::Ready
    }

    /// The findings that are not ready.
    pub fn faults(&self) -> impl Iterator<Item = &Finding> {
        self.checks.iter().filter(|finding| finding.result != Readiness::Ready)
    }
}

impl From<Vec<Finding>> for Checks {
    fn from(checks: Vec<Finding>) -> Self {
        let result = checks.iter().map(|finding| finding.result).fold(Readiness::Ready, Ord::max);
        Self { result, checks }
    }
}

impl Relay {
    /// Whether the relay is working now. A check with no answer `within` this time is not ready.
    ///
    /// | check | is ready when |
    /// |---|---|
    /// | `lease` | it is running, and holds its lease |
    /// | `progress` | none of its calls to the database is stalled |
    /// | `primary` | the server takes writes |
    /// | `retention` | retention is not held up by a failure, such as its archive's |
    /// | `destination` | the destination of the finding's queue passes its own check |
    pub async fn health(&self, within: Duration) -> Checks {
        let (database, deadline) = (self.database(), deadline(within));
        let retention = Finding::by("retention", deadline, async {
            Ok(match database.retention().await?.held_up.filter(|held| held.failing) {
                Some(_) => Err("retention is failing, and `sendoff status` says why".into()),
                None => Ok("retention is not failing".into()),
            })
        });
        let (endpoints, within) =
            (self.configuration().engine().endpoints(), within.min(MAX_DURATION));
        let destinations = threads::run(async move { endpoints.check(within).await });
        let (primary, retention, destinations) =
            tokio::join!(database.check_writable(deadline), retention, destinations);

        let report = self.health_report();
        let lease = match report.leased {
            true => Ok("the relay holds its lease".into()),
            false => Err("the relay holds no lease: it is not running, or cannot renew it".into()),
        };
        let progress = match report.stalls.first() {
            None => Ok("no call to the database is stalled".into()),
            Some(stall) => Err(format!("the relay has been {stall}")),
        };
        let own = [Finding::new("lease", lease), Finding::new("progress", progress)];
        let destinations = destinations.into_iter().map(|(queue, answer)| {
            Finding::new("destination", answer.map(|()| "it passes its check".into())).of(queue)
        });
        own.into_iter().chain([primary, retention]).chain(destinations).collect::<Vec<_>>().into()
    }

    /// Whether the server, the role and the schema suit this relay, judged `within` this time. It is
    /// cheap, and deploying another version does not affect it, so it suits a recurring probe.
    pub async fn database_readiness(&self, within: Duration) -> Checks {
        self.database().check(deadline(within)).await.into()
    }

    /// Whether it could take over from the running relays, judged `within` this time. It changes
    /// nothing. Ask once, before it takes traffic: a newer version's topics make it unsatisfied.
    ///
    /// It looks at the server, the role's privileges, the schema, the stored queues, the keys of
    /// each webhooks queue, and the `registry` of each queue with handlers. That reads
    /// the topic of every waiting message.
    pub async fn readiness(&self, within: Duration) -> Checks {
        self.findings(self.database(), deadline(within)).await.into()
    }

    /// Checks [`readiness`](Self::readiness) and retention, using the connections of `database`.
    #[doc(hidden)]
    pub async fn check_on(&self, database: &Database, within: Duration) -> Checks {
        let configuration = self.configuration();
        let (settings, deadline) = (&configuration.settings, deadline(within));
        let (policy, archive) = (settings.retention.as_ref(), settings.archive.as_deref());
        let (readiness, retention) = tokio::join!(
            self.findings_for_operators(database, within),
            check_retention(Some(database), policy, archive, deadline),
        );
        [readiness, retention].concat().into()
    }

    /// The findings of [`readiness`](Self::readiness), and which running relays are outdated. That
    /// is ready whatever it finds, since a file that is about to be deployed is meant to differ.
    #[doc(hidden)]
    pub async fn findings_for_operators(
        &self,
        database: &Database,
        within: Duration,
    ) -> Vec<Finding> {
        let (configuration, deadline) = (self.configuration(), deadline(within));
        let mut findings = self.findings(database, deadline).await;
        if findings.iter().any(|f| (f.check, f.result) == ("schema", Readiness::Ready)) {
            let answer = async {
                let outdated = database.outdated_relays(&configuration.settings.digests).await?;
                let said = outdated.iter().map(ToString::to_string).reduce(|a, b| a + " " + &b);
                Ok(Ok(said.unwrap_or("no running relay has another destination".into())))
            };
            findings.push(Finding::by("relays", deadline, answer).await);
        }
        findings
    }

    async fn findings(&self, database: &Database, deadline: Instant) -> Vec<Finding> {
        let mut findings = database.check(deadline).await;
        if findings.iter().any(|f| (f.check, f.result) == ("schema", Readiness::Ready)) {
            let configuration = self.configuration();
            let queues = configuration.declarations();
            findings.extend(
                database.check_queues(&queues, &configuration.settings.limits, deadline).await,
            );
            if let schedules @ [_, ..] = &configuration.settings.schedules[..] {
                let answer = async {
                    Ok(match database.plan_schedules(schedules).await {
                        Err(invalid @ Error::InvalidSchedule { .. }) => Err(invalid.to_string()),
                        plan => Ok(plan.map(|_| "every schedule can tick".into())?),
                    })
                };
                findings.push(Finding::by("schedules", deadline, answer).await);
            }
            #[cfg(feature = "webhooks")]
            for webhooks in &configuration.settings.webhooks {
                let answer = webhooks.check_keys(database);
                findings.push(
                    Finding::by("encryption_key", deadline, answer).await.of(webhooks.name()),
                );
            }
            for (queue, target) in &configuration.queues {
                let Some(coverage) = target.coverage() else { continue };
                let answer = registry::check(database, queue, &coverage);
                findings.push(Finding::by("registry", deadline, answer).await.of(&queue.name));
            }
        }
        findings
    }
}

fn deadline(within: Duration) -> Instant {
    Instant::now() + within.min(MAX_DURATION)
}
