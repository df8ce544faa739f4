//! A link reaches its own tenant, for as long as it lasts, and nothing else.

use super::*;

/// Every route, as a line like `GET /portal/edit`. They are read from the router, so none is left out.
fn routes() -> Vec<String> {
    let source = include_str!("../../../../server/src/portal/mod.rs");
    let routes = source.split(".route(\"").skip(1).flat_map(|rest| {
        let (path, handlers) = rest.lines().next().unwrap().split_once('"').unwrap();
        let methods =
            ["get", "post"].into_iter().filter(move |it| handlers.contains(&format!("{it}(")));
        methods.map(move |method| format!("{} {path}", method.to_uppercase()))
    });
    let routes: Vec<_> = routes.collect();
    assert_eq!(routes.len(), 16);
    routes
}

/// Two tenants, each with an endpoint and a dead delivery.
struct Neighbours {
    site: Site,
    mine: (String, String),
    theirs: (String, String),
}

impl Neighbours {
    fn new() -> Self {
        let site = Site::new("https://app.example.com");
        let ids = ["mine", "theirs"].map(|tenant| (tenant, site.add(tenant, "/broken")));
        for tenant in ["mine", "theirs"] {
            site.enqueue(tenant, &format!("{tenant}-id"), tenant);
        }
        site.app.await_states("customers", "dead 2");
        let [mine, theirs] = ids.map(|(tenant, id)| {
            let page = site.call(&format!("GET {tenant}/endpoints/{id}/deliveries"), Value::Null);
            (id, page.json(200)["items"][0]["id"].as_str().unwrap().into())
        });
        Self { site, mine, theirs }
    }

    /// Sends fields that would work on any route, if the link and the ids were right.
    fn try_route(&self, route: &str, query: &str, headers: Option<&str>) -> Answer {
        let form = format!("url={}/new&since=1h", self.site.receiver.url);
        let (line, form) =
            (format!("{route}?{query}"), if route.starts_with("GET") { "" } else { &form });
        headers
            .map_or_else(|| self.site.send(&line, form), |it| self.site.send_with(&line, it, form))
    }

    /// All that a route could change.
    fn state(&self) -> (String, usize) {
        let sql = "select (select array_agg(revision order by flow) from sendoff.webhook_endpoints), count(*)
            from sendoff.audit_log where actor like 'portal%'";
        (self.site.app.sql(sql), self.site.receiver.count())
    }
}

#[test]
fn no_id_cursor_or_filter_reaches_another_tenant() {
    let both = Neighbours::new();
    let Neighbours { site, mine, theirs } = &both;
    let (token, before) = (site.token("mine"), both.state());
    let takes_no_id = ["GET /portal", "GET /portal/events", "GET /portal/new", "POST /portal/new"];
    let with = |id: &str, delivery: &str| {
        format!("token={token}&id={id}&delivery={delivery}&tenant=theirs&queue=customers")
    };
    for route in routes().iter().filter(|it| !takes_no_id.contains(&it.as_str())) {
        let answer = both.try_route(route, &with(&theirs.0, &theirs.1), None);
        assert_eq!(answer.status, 404, "{route}");
        // It cannot be told from an endpoint that does not exist.
        assert_eq!(answer.text, both.try_route(route, &with("ep_none", "1"), None).text);
    }
    for route in ["GET /portal/delivery", "POST /portal/retry"] {
        assert_eq!(both.try_route(route, &with(&mine.0, &theirs.1), None).status, 404, "{route}");
    }
    assert_eq!(both.state(), before);

    let past_theirs = theirs.1.parse::<i64>().unwrap() + 1;
    for state in ["", "dead", "delivered", "discarded", "missed"] {
        for after in [String::new(), format!("0-{past_theirs}"), format!("1-{past_theirs}")] {
            let query = format!("{}&state={state}&after={after}", with(&mine.0, ""));
            let page = both.try_route("GET /portal/endpoint", &query, None);
            assert_eq!(page.status, 200);
            assert_eq!(
                page.text.contains("mine-id"),
                ["", "dead", "missed"].contains(&state),
                "{query}"
            );
            assert!(!page.text.contains("theirs-id") && !page.text.contains(&theirs.1));
        }
    }
    for wrong in ["state=theirs", "after=theirs", "after=0--1", "state=%00"] {
        let query = format!("token={token}&id={}&{wrong}", mine.0);
        assert_eq!(both.try_route("GET /portal/endpoint", &query, None).status, 400, "{wrong}");
    }

    // With its own ids every route works, so the refusals above were for the ids alone.
    let mut routes = routes();
    routes.sort_by_key(|it| (it.ends_with("/delete"), it.ends_with("/disable")));
    for route in routes {
        let answer = both.try_route(&route, &with(&mine.0, &mine.1), None);
        assert!([200, 303].contains(&answer.status), "{route}: {}", answer.text);
        assert!(!answer.text.contains(&theirs.0) && !answer.text.contains("theirs-id"), "{route}");
    }
    assert_eq!(site.app.sql("select id from sendoff.endpoints where tenant = 'theirs'"), theirs.0);
}

#[test]
fn every_route_refuses_a_dead_link_and_every_form_refuses_another_site() {
    let both = Neighbours::new();
    let Neighbours { site, mine: (id, delivery), .. } = &both;
    let revoked = site.token("mine");
    assert_eq!(site.send(&format!("GET /portal?token={revoked}"), "").status, 200);
    let theirs = site.token("theirs");
    site.call("DELETE mine/portal", Value::Null).json(200);
    assert_eq!(site.send(&format!("GET /portal?token={theirs}"), "").status, 200);
    let good = site.token("mine");
    let brief = site.call("POST mine/portal", json!({ "expires_in": "1ms" })).json(201);
    let expired = "select count(*) from sendoff.portal_links where expires_at < now()";
    eventually_eq(|| site.app.number(expired), 1);
    let before = both.state();

    let with = |token: &str| format!("token={token}&id={id}&delivery={delivery}");
    for route in routes() {
        for token in [&*revoked, brief["token"].as_str().unwrap(), OPERATOR, "", "%00%ff"] {
            let answer = both.try_route(&route, &with(token), None);
            assert_eq!(answer.status, 403, "{route} with {token:?}");
            assert!(answer.text.contains("no longer valid") && !answer.text.contains(id));
            assert!(answer.head.contains("frame-ancestors https://app.example.com\r\n"));
        }
        let elsewhere = [
            "sec-fetch-site: cross-site\r\n",
            "sec-fetch-site: same-site\r\n",
            "origin: https://app.example.com\r\n",
            "",
        ];
        for headers in elsewhere.into_iter().filter(|_| route.starts_with("POST")) {
            let answer = both.try_route(&route, &with(&good), Some(headers));
            assert!(
                answer.status == 403 && answer.text.contains("another site"),
                "{route} {headers}"
            );
        }
    }
    assert_eq!(both.state(), before);
    assert_eq!(site.api.send(&good, "GET status", "", "").status, 401);
}

#[test]
fn a_customer_sees_neither_an_operators_reason_nor_the_cause_of_our_own_failure() {
    let Neighbours { site, mine: (id, delivery), .. } = Neighbours::new();
    let query = format!("token={}&id={id}&delivery={delivery}", site.token("mine"));
    site.app.cli("messages discard mine-id --queue customers --reason suspected").ok();
    site.app.await_states("customers", "dead 1, discarded 1");
    for page in ["endpoint", "delivery"] {
        let answer = site.send(&format!("GET /portal/{page}?{query}"), "");
        assert!(answer.text.contains("Withdrawn") && !answer.text.contains("suspected"));
    }
    for path in [String::new(), format!("/{delivery}")] {
        let line = format!("GET mine/endpoints/{id}/deliveries{path}");
        let shown = site.call(&line, Value::Null).json(200).to_string();
        assert!(shown.contains("discarded") && !shown.contains("suspected"), "{shown}");
    }
    site.app.sql("update sendoff.webhook_endpoints set key_id = 'lost' where tenant = 'mine'");
    let answer = site.send(&format!("GET /portal?{query}"), "");
    assert!(answer.status == 503 && !answer.text.contains("encryption_key"), "{}", answer.text);
    assert!(site.api.process.log().contains("encryption_key lacks the key"));
}
