//! The relays, and the lanes that they own.

use sendoff_postgres::operations::{LaneStatus, LostRelay, OutdatedRelay, Paged, RelayStatus};

use super::prelude::*;

const LOST_ROWS: u16 = 5;

#[derive(Template)]
#[template(path = "relays.html")]
struct Relays<'a> {
    relays: Paged<RelayStatus>,
    outdated_relays: Vec<OutdatedRelay>,
    lost: Paged<LostRelay>,
    lanes: Paged<LaneStatus>,
    params: &'a Params,
}

pub(in crate::console) async fn show(request: PageRequest) -> Answer {
    let (database, params) = (request.database(), &request.params);
    let (relays_from, lanes_from) = (params.parse("relays_after")?, params.parse("after")?);
    let lost_from = params.parse("lost_after")?;
    let (relays, lost, lanes) = tokio::try_join!(
        database.relay_statuses(relays_from, ROWS),
        database.lost_relays(lost_from, LOST_ROWS),
        database.lanes(params.get("queue"), params.get("relay"), lanes_from, ROWS),
    )?;
    let outdated_relays = database.outdated_relays(&<_>::default()).await?;
    Page::live("Relays", &Relays { relays, outdated_relays, lost, lanes, params })
}
