//! Kept replies.

use crate::{
    Site,
    support::api::{OPERATOR, READ},
};

#[test]
fn an_operator_sees_a_reply_as_text_on_request_and_a_reader_sees_its_size() {
    let site = Site::new(&[("q", "http.keep_reply = '16B'")]);
    site.app.enqueue_with("q", "", "dead <b>Hildegard</b> was here", "id => 'm'");
    site.app.await_states("q", "dead 1");

    let reader = site.browser(READ);
    reader.open(&site.url("/message?id=m"));
    reader.sees(".reply", "16 bytes of reply kept");
    assert!(!reader.text("body").contains("Hildegard") && reader.text(".reply a").is_empty());
    drop(reader);

    let operator = site.browser(OPERATOR);
    operator.open(&site.url("/message?id=m"));
    operator.click(".reply a", "Show reply");
    operator.sees(".reply", "The first 16 bytes of the reply <b>Hildegard</b>");
}
