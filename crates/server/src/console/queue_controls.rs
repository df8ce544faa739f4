//! Pausing, resuming and limiting one queue or several, or one tenant in them.

use askama::Template;
use axum::http::StatusCode;
use sendoff::{
    access::Role,
    postgres::operations::{
        Overrides, QueueSettings, TenantOverrides, TenantSetting, TenantSettings,
    },
};
use sendoff_core::{Limit, text::parse_rate};

use super::{
    format::{Count, Measure},
    page::{Answer, Page},
    params::Params,
    session::PageRequest,
};
use crate::Problem;

#[derive(Clone, Copy, PartialEq)]
enum Control {
    Pause,
    Resume,
    Limit,
}

impl Control {
    fn read(request: &PageRequest) -> Result<(Self, Vec<&str>), Problem> {
        request.caller.require(Role::Operator)?;
        let control = match request.params.required("action")? {
            "pause" => Self::Pause,
            "resume" => Self::Resume,
            "limit" => Self::Limit,
            _ => return Err(Problem::invalid("action", "there is no such action")),
        };
        if request.params.get("queue").is_none() {
            return Err(Problem::invalid("queue", "choose at least one queue"));
        }
        Ok((control, request.params.all("queue").collect()))
    }

    fn label(self) -> &'static str {
        match self {
            Self::Pause => "Pause",
            Self::Resume => "Resume",
            Self::Limit => "Set limits",
        }
    }
}

/// What the dialog shows of a queue, or of the tenant in it.
struct Target {
    queue: String,
    /// Its own pause and limits. The change is refused if this text is no longer true.
    settings: String,
    /// The other limits that hold it back.
    within: Vec<String>,
    is_overridden: bool,
}

impl Target {
    async fn read_all(request: &PageRequest, names: &[&str]) -> Result<Vec<Self>, Problem> {
        let (database, mut targets) = (request.database(), Vec::new());
        let shared = database.shared_limits().await?;
        for name in names {
            let queue = database.queue(name).await?;
            let mut target = Self::of_queue(&queue, &shared);
            if let Some(tenant) = tenant(&request.params) {
                target = target.narrow_to(&database.tenant(name, tenant).await?);
            }
            targets.push(target);
        }
        Ok(targets)
    }

    fn of_queue(queue: &QueueSettings, shared: &[Limit]) -> Self {
        let pause = match &queue.pause_reason {
            Some(reason) => format!("paused, as {reason} · "),
            None => paused(queue.paused).into(),
        };
        let shared = shared.iter().filter(|limit| queue.shared_limit.as_ref() == Some(&limit.name));
        let describe = |Limit { name, rate, burst, concurrency }: &Limit| {
            format!(
                "shared limit {name}: {}",
                limits(*rate, burst.get(), concurrency.map(Into::into))
            )
        };
        Self {
            queue: queue.name.clone(),
            settings: pause + &limits(queue.rate, queue.burst, Some(queue.concurrency)),
            within: shared.map(describe).collect(),
            is_overridden: queue.overrides != Overrides::default(),
        }
    }

    fn narrow_to(mut self, tenant: &TenantSettings) -> Self {
        self.within.insert(0, format!("the queue: {}", self.settings));
        let limits = limits(tenant.rate, tenant.burst, tenant.concurrency);
        Self {
            settings: format!("{}{limits} · weight {}", paused(tenant.paused), tenant.weight),
            is_overridden: tenant.overrides != TenantOverrides::default(),
            ..self
        }
    }
}

fn paused(is_paused: bool) -> &'static str {
    if is_paused { "paused · " } else { "" }
}

fn limits(rate: Option<f64>, burst: u32, concurrency: Option<u32>) -> String {
    let rate = rate.map_or("no rate limit".into(), |it| format!("{}, burst {burst}", it.limit()));
    concurrency.iter().fold(rate, |text, slots| format!("{text} · {slots} at once"))
}

#[derive(Template)]
#[template(path = "queue_controls.html")]
struct Confirmation {
    control: Control,
    targets: Vec<Target>,
    params: Params,
}

impl Confirmation {
    fn is_overridden(&self) -> bool {
        self.targets.iter().any(|target| target.is_overridden)
    }
}

pub(super) async fn ask(request: PageRequest) -> Answer {
    let (control, names) = Control::read(&request)?;
    let targets = Target::read_all(&request, &names).await?;
    let params = request.params.only(&["action", "queue", "tenant"]);
    let params = targets.iter().fold(params, |it, target| it.and("seen", &target.settings));
    Page::new(control.label(), &Confirmation { control, targets, params })
}

/// Refuses a change whose dialog showed settings that someone has changed since.
async fn check_seen(request: &PageRequest, names: &[&str]) -> Result<(), Problem> {
    let targets = Target::read_all(request, names).await?;
    match targets.iter().zip(request.params.all("seen")).find(|(now, seen)| now.settings != *seen) {
        None => Ok(()),
        Some((Target { queue, settings, .. }, _)) => {
            let why = format!(
                "the settings in {queue} have changed since you saw them, and are now: {settings}. \
                 Nothing was changed, so go back and look again"
            );
            Err(Problem::new(StatusCode::CONFLICT, why))
        }
    }
}

/// An empty name is passed on to be refused, so that it never stands for the whole queue.
fn tenant(params: &Params) -> Option<&str> {
    params.all("tenant").next()
}

#[derive(Template)]
#[template(path = "queue_controls_done.html")]
struct Done<'a> {
    control: Control,
    /// As they are after the change.
    targets: Vec<Target>,
    tenant: Option<&'a str>,
}

pub(super) async fn apply(request: PageRequest) -> Answer {
    let (control, names) = Control::read(&request)?;
    let (database, params, actor) = (request.database(), &request.params, request.actor());
    let (tenant, clears) = (tenant(params), params.get("clear").is_some());
    let whole = |text: &str| text.parse().map_err(|_| "write a whole number, from 1");
    let mut own = TenantOverrides::default();
    own.rate = params.read("rate", parse_rate)?;
    own.burst = params.read("burst", whole)?;
    own.concurrency = params.read("concurrency", whole)?;
    own.weight = params.read("weight", whole)?.filter(|_| tenant.is_some());
    if control == Control::Limit && !clears && own == TenantOverrides::default() {
        return Err(Problem::invalid("rate", "give at least one limit").into());
    } else if clears && own != TenantOverrides::default() {
        let why = "either give limits or go back to those in the file, and not both";
        return Err(Problem::new(StatusCode::BAD_REQUEST, why).into());
    }
    check_seen(&request, &names).await?;
    let clear = if clears { &TenantSetting::ALL[..] } else { &[] };
    for (done, name) in names.iter().enumerate() {
        let changed = match control {
            Control::Limit => {
                database.limit_queue_or_tenant((name, tenant), clear, own, &actor).await
            }
            _ => {
                database
                    .pause_queue_or_tenant((name, tenant), control == Control::Pause, &actor)
                    .await
            }
        };
        changed.map_err(|error| {
            let mut problem = Problem::from(error);
            if done > 0 {
                problem.error += &format!("; {} before {name} had been changed", done.of("queue"));
            }
            problem
        })?;
    }
    let targets = Target::read_all(&request, &names).await?;
    Page::new(control.label(), &Done { control, targets, tenant })
}
