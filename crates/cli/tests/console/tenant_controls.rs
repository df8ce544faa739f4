//! The page of tenants.

use crate::{
    Site,
    support::api::{OPERATOR, READ},
};

const NAME: &str = "<b>a&queue=b</b> \"c\"";

#[test]
fn an_operator_limits_pauses_and_resumes_a_tenant_whose_name_stays_text() {
    let site = Site::new(&[("q", "")]);
    site.app.enqueue_with("q", "", "dead no", &format!("tenant => $${NAME}$$"));
    site.app.enqueue("q", "", "dead no");
    site.app.await_states("q", "dead 2");
    let own = || site.app.sql("select tenant, rate, weight, paused from sendoff.tenant_settings");

    let browser = site.browser(OPERATOR);
    browser.open(&site.url("/queue?name=q"));
    browser.click("main a", "Tenants");
    browser.sees("tbody", NAME);
    browser.sees("tbody", "No tenant");
    browser.click("tbody button", "Set limits");
    browser.type_in("#dialog [name=rate]", "5/s");
    browser.type_in("#dialog [name=weight]", "3");
    browser.confirm(&format!("Set limits: tenant {NAME}"), "new plan");
    browser.sees("tbody", "5/s, burst 1 · weight 3");
    browser.click("tbody button", "Pause");
    browser.confirm("Pause: tenant", "spam");
    assert_eq!(own(), format!("{NAME}|5|3|t"));
    assert_eq!(site.app.sql("select paused, overrides from sendoff.queues"), "f|{}");

    for page in ["/", "/queue?name=q"] {
        browser.open(&site.url(page));
        browser.sees(".notice", "Part of q is held back: 1 tenant is paused");
    }
    browser.click(".notice a", "1 tenant is paused");
    browser.click("tbody button", "Resume");
    browser.confirm("Resume: tenant", "it was not");
    assert_eq!(own(), format!("{NAME}|5|3|f"));
    browser.assert_no_errors();

    // An empty name must not stand for the whole queue.
    assert_eq!(site.ask("POST /queues/change/apply", "action=pause&queue=q&tenant=").status, 400);
    let reader = site.send("GET /tenants", &format!("authorization: Bearer {READ}\r\n"), "");
    assert!(reader.text.contains("weight 3") && !reader.text.contains("Set limits"), "{reader:?}");
}
