//! Ticks and the focus stay with their messages, wherever the rows go.

use serde_json::json;

use crate::{
    Browser, Site,
    support::{api::OPERATOR, eventually_eq},
};

impl Browser {
    #[track_caller]
    fn sees_ticked(&self, ids: &str) {
        eventually_eq(|| self.text("tr:has(td :checked) small.id"), ids);
    }
}

impl Site {
    /// Those of the first `count` messages that are no longer dead.
    fn settled(&self, count: usize) -> String {
        self.app.sql(&format!(
            "select string_agg('m' || n, ' ' order by n) from generate_series(1, {count}) n
            where 'm' || n not in (select id from sendoff.messages where state = 'dead')"
        ))
    }
}

#[test]
fn after_back_the_same_messages_are_ticked_though_a_row_has_gone() {
    let site = Site::new(&[("q", "")]);
    site.fill_with_dead("q", 10);
    let browser = site.browser(OPERATOR);
    browser.open(&site.url("/messages?queue=q&state=dead"));
    ["m5", "m7", "m9"].into_iter().for_each(|id| browser.tick(id));
    browser.click("tbody tr:nth-child(2) a.name", "");
    browser.click("button", "Discard");
    browser.confirm("Discard: 1 message", "one");
    browser.back();
    browser.sees("#total", "9 messages");
    browser.sees_ticked("m5 m7 m9");
    browser.click(".ticked button", "Discard");
    browser.confirm("Discard: 3 messages", "three");
    assert_eq!(site.settled(10), "m2 m5 m7 m9");
    browser.sees("#total", "6 messages");
    assert_eq!(browser.text("[data-ticked]"), "");
    browser.assert_no_errors();
}

#[test]
fn ticks_last_through_paging_and_stay_in_their_own_list() {
    let site = Site::new(&[("q", "")]);
    site.fill_with_dead("q", 105);
    let browser = site.browser(OPERATOR);
    browser.open(&site.url("/messages?queue=q&state=dead"));
    browser.sees("#total", "105 messages");
    browser.tick("m3");
    browser.click("[rel=next]", "");
    browser.sees(".ticked", "1 ticked, 1 not on this page");
    browser.tick("m53");
    browser.click("[rel=next]", "");
    browser.tick("m101");
    browser.click("[rel=prev]", "");
    browser.sees_ticked("m53");

    // A message's own link leads back to this page of this list.
    browser.click("td.main a", "q");
    browser.click("#payload a", "Show payload");
    browser.sees("pre", "ticket 51");
    browser.click("a.up", "Messages");
    browser.sees_ticked("m53");

    browser.click(".tabs a", "Any");
    browser.sees(".tabs [aria-current]", "Any");
    browser.sees(".unticked", "All that match");
    browser.tick("m1");
    browser.click(".ticked button", "Untick all");
    browser.sees_ticked("");
    browser.click(".tabs a", "Dead");
    browser.sees(".ticked", "3 ticked, 2 not on this page");
    browser.click(".ticked button", "Discard");
    browser.confirm("Discard: 3 messages", "closed");
    assert_eq!(site.settled(105), "m3 m53 m101");
    browser.assert_no_errors();
}

#[test]
fn a_refresh_keeps_the_focus_on_its_message_or_drops_it() {
    let site = Site::new(&[("q", "")]);
    site.fill_with_dead("q", 4);
    let browser = site.browser(OPERATOR);
    browser.open(&site.url("/messages?queue=q&state=dead"));
    browser.run("document.querySelector('tbody tr:nth-child(2) button').focus()", json!([]));
    for (gone, left, focused) in [("m1", "3 messages", "m2"), ("m2", "2 messages", "")] {
        site.app.cli(&format!("messages discard --queue q --reason r {gone}")).ok();
        browser.sees("#total", left);
        let row =
            "return document.activeElement.closest('tr')?.querySelector('.id').innerText ?? ''";
        assert_eq!(browser.run(row, json!([])), focused);
    }
    browser.assert_no_errors();
}
