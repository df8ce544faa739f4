//! The page of schedules.

use crate::{
    Site,
    support::api::{OPERATOR, READ},
};

const NAME: &str = "<b>a&action=run</b> \"c\"";

#[test]
fn an_operator_pauses_runs_and_resumes_a_schedule_whose_name_stays_text() {
    let site = Site::new(&[("q", "")]);
    site.app.sql(&format!(
        "select sendoff.put_schedule($${NAME}$$, '* * * * * *', 'q', '\"hunter2\"')"
    ));
    let browser = site.browser(OPERATOR);
    browser.open(&site.url("/queues"));
    browser.click("main a", "Schedules");
    browser.sees("tbody", NAME);
    site.receiver.await_count(1);
    browser.click("tbody button", "Pause");
    browser.confirm(&format!("Pause: schedule {NAME}"), "too often");
    browser.sees("tbody", "paused");
    browser.click("tbody button", "Run now");
    browser.confirm("Run now: schedule", "once more");
    browser.click("tbody button", "Resume");
    browser.confirm("Resume: schedule", "it was not");
    browser.assert_no_errors();
    let audit =
        "select string_agg(action || ' ' || reason, ', ' order by id) from sendoff.audit_log";
    let expected = "pause_schedule too often, run_schedule once more, resume_schedule it was not";
    assert_eq!(site.app.sql(audit), expected);

    let reader = site.send("GET /schedules", &format!("authorization: Bearer {READ}\r\n"), "").text;
    assert!(reader.contains("/message?id=") && reader.contains("Next tick"), "{reader}");
    assert!(!reader.contains("Run now") && !reader.contains("hunter2"), "{reader}");
}
