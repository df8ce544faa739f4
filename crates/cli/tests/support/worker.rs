//! A worker's calls.

use serde_json::{Value, json};

use super::{
    api::{Answer, Api, WORKER},
    eventually,
};

impl Api {
    pub(crate) fn as_worker(&self, path: &str, body: Value) -> Answer {
        self.send(WORKER, &format!("POST {path}"), "", &body.to_string())
    }

    /// The claims of one call, once the relay has joined.
    #[track_caller]
    pub(crate) fn try_claim(&self, queue: &str, most: usize, wait: &str) -> Vec<Value> {
        let (path, mut answer) = (format!("queues/{queue}/claim"), None);
        eventually("the relay serves workers", || {
            answer.insert(self.as_worker(&path, json!({"max": most, "wait": wait}))).status != 503
        });
        answer.unwrap().json(200)["claims"].as_array().unwrap().clone()
    }

    /// Claims until it has `count` messages.
    #[track_caller]
    pub(crate) fn claim(&self, queue: &str, count: usize) -> Vec<Value> {
        let mut claims = Vec::new();
        eventually("there are messages to claim", || {
            claims.extend(self.try_claim(queue, count - claims.len(), "5s"));
            claims.len() == count
        });
        claims
    }

    /// Whether the claim was held.
    #[track_caller]
    pub(crate) fn extend(&self, claim: &Value, time: &str) -> bool {
        let body = json!({"tokens": [claim["token"]], "for": time});
        self.as_worker("claims/extend", body).json(200)["held"] == json!([claim["token"]])
    }

    /// Settles with an outcome's name, or with all the fields. Returns whether that was recorded.
    #[track_caller]
    pub(crate) fn settle(&self, claim: &Value, how: impl Into<Value>) -> bool {
        let mut how = how.into();
        if how.is_string() {
            how = json!({"outcome": how});
        }
        how["token"] = claim["token"].clone();
        self.as_worker("claims/settle", json!({"claims": [how]})).json(200)["recorded"]
            == json!([claim["token"]])
    }
}
