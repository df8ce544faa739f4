//! Pausing, resuming and running a schedule.

use askama::Template;
use sendoff::{access::Role, postgres::operations::ScheduleStatus};

use super::{
    format::When,
    page::{Answer, Page},
    params::Params,
    session::PageRequest,
};
use crate::Problem;

#[derive(Clone, Copy, PartialEq)]
enum Control {
    Pause,
    Resume,
    Run,
}

impl Control {
    fn read(request: &PageRequest) -> Result<(Self, &str), Problem> {
        request.caller.require(Role::Operator)?;
        let control = match request.params.required("action")? {
            "pause" => Self::Pause,
            "resume" => Self::Resume,
            "run" => Self::Run,
            _ => return Err(Problem::invalid("action", "there is no such action")),
        };
        Ok((control, request.params.required("schedule")?))
    }

    fn label(self) -> &'static str {
        ["Pause", "Resume", "Run now"][self as usize]
    }
}

#[derive(Template)]
#[template(path = "schedule_controls.html")]
struct Confirmation {
    control: Control,
    schedule: ScheduleStatus,
    params: Params,
}

pub(super) async fn ask(request: PageRequest) -> Answer {
    let (control, name) = Control::read(&request)?;
    let schedule = request.database().schedule(name).await?;
    let params = request.params.only(&["action", "schedule"]);
    Page::new(control.label(), &Confirmation { control, schedule, params })
}

#[derive(Template)]
#[template(path = "schedule_controls_done.html")]
struct Done {
    schedule: ScheduleStatus,
    /// The message that a run enqueued.
    message: Option<String>,
}

pub(super) async fn apply(request: PageRequest) -> Answer {
    let ((control, name), database) = (Control::read(&request)?, request.database());
    let actor = request.actor();
    let message = if control == Control::Run {
        Some(database.run_schedule(name, &actor).await?)
    } else {
        database.set_schedule_paused(name, control == Control::Pause, &actor).await?;
        None
    };
    Page::new(control.label(), &Done { schedule: database.schedule(name).await?, message })
}
