//! The schedules, with their last and next ticks.

use sendoff::jiff::Timestamp;
use sendoff_postgres::operations::{
    Cursor, Moment, Paged, ScheduleFilter, ScheduleState, ScheduleStatus,
};

use super::prelude::*;

/// A tick that is no further in the past is about to be enqueued.
const OVERDUE_SECONDS: f64 = 10.0;

#[derive(Template)]
#[template(path = "schedules.html")]
struct Schedules<'a> {
    schedules: Vec<ScheduleStatus>,
    next: Option<Cursor>,
    params: &'a Params,
    is_operator: bool,
}

impl Schedules<'_> {
    fn is_overdue(&self, it: &ScheduleStatus) -> bool {
        let now = Moment::from(Timestamp::now());
        it.next_tick_at.is_some_and(|tick| now.seconds_since(tick) > OVERDUE_SECONDS)
    }
}

pub(in crate::console) async fn show(request: PageRequest) -> Answer {
    let (params, mut filter) = (&request.params, ScheduleFilter::default());
    filter.name = params.get("name").map(String::from);
    filter.tenant = params.get("tenant").map(String::from);
    filter.state = params.parse("state")?;
    let Paged { items, next } =
        request.database().schedules(&filter, params.parse("after")?, ROWS).await?;
    let page = Schedules { schedules: items, next, params, is_operator: request.is_operator() };
    Page::live("Schedules", &page)
}
